"""Of each API, the part whose cost has a bound. It does no I/O.

Fields, tools and content are allowed by name, so what a provider adds later costs nothing here:
an unknown field is left out, and an unknown tool or kind of content is refused.
"""

import re
from abc import ABC, abstractmethod
from base64 import b64decode
from collections.abc import Callable, Set
from typing import Any

from tailrace.models.http_model import HttpModel
from tailrace.models.media import NO_LOAD, Attachment, Load
from tailrace.ports import ModelRequest
from tailrace.proxy.refusals import Refused, unbounded
from tailrace_schemas.conversation import Media

type Json = dict[str, Any]

_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)
_BUILT_IN_TOOL = Load(0, 2000, 0)
"""The provider writes such a tool's description itself, and bills for it."""
_LEAST_THINKING = 1024


class Api(ABC):
    """A value of the wrong shape raises one of MISSHAPEN."""

    path: str
    history = "messages"
    caps: tuple[str, ...]
    kept: Set[str]
    refused: Set[str]
    headers: tuple[str, ...] = ()

    def __init__(self, model: HttpModel, tenant: str) -> None:
        self._model = model
        self._tenant = tenant
        self._load = NO_LOAD

    def envelope(self, given: Json) -> tuple[Json, int]:
        """The request with the alias's model, tier and cap; and that cap."""
        for name in self.refused:
            if given.get(name):
                raise unbounded(f"the field {name}")
        asked = [given[name] for name in self.caps if given.get(name) is not None]
        if not all(type(each) is int and each > 0 for each in asked):
            raise Refused(f"{self.caps[0]} is a whole number above 0.")
        cap = min([*asked, self._model.config.max_output_tokens])
        request = {k: v for k, v in given.items() if k in self.kept and v is not None}
        ours = self._model.dialect.settings(ModelRequest(self._tenant, "", ()), cap, frozenset())
        fixed = "model", "store", "service_tier", "prompt_cache_key", *self.caps
        request |= {name: ours[name] for name in fixed if name in ours}
        self._adjust(request, cap)
        return request, cap

    def bounded(self, field: str, item: Any) -> Load:
        """Check one item of a field, and fit its media in place. Gives what it adds to a bound."""
        self._load = NO_LOAD
        if field == "tools":
            self._tool(item)
        elif field in (self.history, "system") and not isinstance(item, str):
            self._item(item)
        return self._load

    @abstractmethod
    def _adjust(self, request: Json, cap: int) -> None: ...

    @abstractmethod
    def _tool(self, tool: Json) -> None: ...

    @abstractmethod
    def _item(self, item: Json) -> None: ...

    def _attach(self, media_type: str, encoded: str) -> Attachment:
        part, load = self._model.attach(Media(media_type, b64decode(encoded, validate=True)))
        if not isinstance(part, Attachment):
            raise unbounded(f"an attachment of type {media_type}")
        self._load += load
        return part

    def _attach_url(self, holder: Json, key: str) -> None:
        found = _DATA_URL.fullmatch(holder.get(key) or "")
        if found is None or holder.get("file_id") or holder.get("file_url"):
            raise unbounded("a file or an image that is given by its address or id")
        holder[key] = self._attach(found[1], found[2]).url
        holder.pop("detail", None)  # In more detail, it could pass its bound.


MISSHAPEN = AttributeError, KeyError, TypeError, ValueError, RecursionError


def _each(content: Any, check: Callable[[Json], None]) -> None:
    if not isinstance(content, str | None):
        for part in content:
            check(part)


class Messages(Api):
    path = "/v1/messages"
    caps = ("max_tokens",)
    kept = frozenset({
        "messages", "system", "tools", "tool_choice", "thinking", "output_config", "stream",
        "temperature", "top_p", "top_k", "stop_sequences", "cache_control", "context_management",
    })  # fmt: skip
    refused = frozenset({"mcp_servers", "container"})
    headers = "anthropic-version", "anthropic-beta"

    def _adjust(self, request: Json, cap: int) -> None:
        self._cache(request)
        for edit in request.get("context_management", {}).get("edits", ()):
            if not edit["type"].startswith("clear_"):  # Compaction is a further, billed call.
                raise unbounded(f"the context edit {edit['type']}")
        if (thinking := request.get("thinking", {})).get("budget_tokens", 0) >= cap:
            thinking["budget_tokens"] = cap // 2
            if cap // 2 < _LEAST_THINKING:
                del request["thinking"]

    def _cache(self, marked: Json) -> None:
        """Only in the way that the alias's price allows for."""
        if marked.pop("cache_control", None) and self._model.config.prompt_cache:
            marked["cache_control"] = {"type": "ephemeral"}

    def _tool(self, tool: Json) -> None:
        self._cache(tool)
        kind = tool.get("type") or "custom"
        if kind.startswith(("bash_", "text_editor_", "memory_")):
            self._load += _BUILT_IN_TOOL
        elif kind != "custom":
            raise unbounded(f"the server tool {kind}")

    def _item(self, block: Json) -> None:
        self._cache(block)
        match block.get("type", "message"):
            case "message" | "tool_result" | "search_result":
                _each(block.get("content"), self._item)
            case "image" | "document":
                source = block["source"]
                if source["type"] == "base64":
                    fitted = self._attach(source["media_type"], source["data"])
                    source |= {"media_type": fitted.media_type, "data": fitted.base64}
                elif source["type"] != "text":
                    raise unbounded(f"a file or an image whose source is {source['type']}")
            case "text" | "tool_use" | "thinking" | "redacted_thinking":
                pass
            case other:
                raise unbounded(f"content of type {other}")


class Responses(Api):
    path = "/v1/responses"
    history = "input"
    caps = ("max_output_tokens",)
    kept = frozenset({
        "input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning",
        "text", "include", "temperature", "top_p", "stream",
    })  # fmt: skip
    refused = frozenset(
        {"previous_response_id", "conversation", "prompt", "background", "context_management"}
    )

    def _adjust(self, request: Json, cap: int) -> None:
        if reasoning := request.get("reasoning"):
            request["reasoning"] = {
                k: reasoning[k] for k in ("effort", "summary") if k in reasoning
            }
        if not isinstance(request.get("instructions", ""), str):
            raise Refused("instructions is text.")
        choice = request.get("tool_choice", "auto")
        if not isinstance(choice, str) and choice["type"] not in ("function", "custom"):
            raise unbounded(f"the tool_choice {choice['type']}")

    def _tool(self, tool: Json) -> None:
        match tool:
            case {"type": "function" | "custom"}:
                pass
            case {"type": "namespace"}:
                _each(tool["tools"], self._tool)
            case {"type": "local_shell" | "apply_patch"} | {
                "type": "tool_search",
                "execution": "client",
            }:
                self._load += _BUILT_IN_TOOL
            case _:
                raise unbounded(f"the server tool {tool['type']}")

    def _item(self, item: Json) -> None:
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message":
                _each(item["content"], self._part)
            case "function_call_output" | "custom_tool_call_output":
                _each(item["output"], self._part)
            case "additional_tools" | "tool_search_output":
                _each(item["tools"], self._tool)
            case "reasoning":
                if not (item.get("encrypted_content") or item.get("content")):
                    raise unbounded("reasoning that is given only by its id")
            case (
                "function_call"
                | "custom_tool_call"
                | "tool_search_call"
                | "local_shell_call"
                | "local_shell_call_output"
                | "apply_patch_call"
                | "apply_patch_call_output"
            ):
                pass
            case other:
                raise unbounded(f"input of type {other}")

    def _part(self, part: Json) -> None:
        match part["type"]:
            case "input_image":
                self._attach_url(part, "image_url")
                part["detail"] = "auto"
            case "input_file":
                self._attach_url(part, "file_data")
                part["detail"] = "low"
            case "input_text" | "output_text" | "refusal":
                pass
            case other:
                raise unbounded(f"content of type {other}")


class Chat(Api):
    path = "/v1/chat/completions"
    caps = "max_completion_tokens", "max_tokens"
    kept = frozenset({
        "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "stream",
        "reasoning_effort", "verbosity", "temperature", "top_p", "stop", "seed",
        "frequency_penalty", "presence_penalty",
    })  # fmt: skip
    refused = frozenset({"audio", "prediction", "web_search_options", "functions"})

    def envelope(self, given: Json) -> tuple[Json, int]:
        if given.get("n") not in (None, 1):
            raise unbounded("more than one choice")
        return super().envelope(given)

    def _adjust(self, request: Json, cap: int) -> None:
        if request.get("stream"):
            request["stream_options"] = {"include_usage": True}

    def _tool(self, tool: Json) -> None:
        if tool["type"] not in ("function", "custom"):
            raise unbounded(f"the server tool {tool['type']}")

    def _item(self, message: Json) -> None:
        if message.get("audio"):
            raise unbounded("audio")
        _each(message.get("content"), self._part)

    def _part(self, part: Json) -> None:
        match part["type"]:
            case "image_url":
                self._attach_url(part["image_url"], "url")
            case "file":
                self._attach_url(part["file"], "file_data")
            case "text" | "refusal":
                pass
            case other:
                raise unbounded(f"content of type {other}")


APIS: dict[str, type[Api]] = {
    "anthropic": Messages,
    "openai-responses": Responses,
    "openai-chat": Chat,
}
