"""`tailrace runs prompt`."""

import sys
import zlib
from contextlib import aclosing

import msgspec

from tailrace.errors import ConfigError, TailraceError
from tailrace.ports import ModelRequest
from tailrace_cli.commands.shared import DEFAULTS, Common
from tailrace_cli.commands.terminal import err, one_line, out, plain, print_json
from tailrace_schemas.api import Prompt


async def prompt(
    run: str, /, *, step: int, request: int | None = None, common: Common = DEFAULTS
) -> None:
    """Print what a run sent to its model, in the provider's own format.

    Args:
        run: The run's id.
        step: Which of the model's turns, from 1.
        request: Which of that step's requests, if it had retries or summaries. Else the last.
    """
    async with common.connect() as client:
        sent = await client.prompt(run, step, request)
    body, doubt = await _rendered(sent)
    if common.json:
        text = None if body is None else body.decode()
        print_json(msgspec.to_builtins(sent) | {"body": text, "exact": doubt is None})
        return
    about = f"Request {sent.request} of {sent.requests} in step {step}, a {sent.purpose}"
    flags = " It was sent with the flags for streaming added." if sent.streamed else ""
    err.print(one_line(f"{about}, to {sent.alias} ({sent.model}).{flags}", "dim"), soft_wrap=True)
    if doubt:
        err.print(one_line(f"warning: {doubt}", "yellow"), soft_wrap=True)
    if body is None:
        print_json(sent)
    elif out.is_terminal:
        out.print(plain(body.decode()), soft_wrap=True)
    else:
        sys.stdout.buffer.write(body)


async def _rendered(sent: Prompt) -> tuple[bytes | None, str | None]:
    """The provider's body, if it can be made here; and why it is not exact, if it is not."""
    # Not at the top, since every `tailrace runs` command imports this module.
    from tailrace.config_loader import configured_settings
    from tailrace.models import build_model

    request = ModelRequest(
        sent.tenant,
        sent.instructions,
        sent.messages,
        sent.tools,
        sent.output_schema,
        max_output_tokens=sent.max_output_tokens,
        phrases=sent.phrases,
    )
    try:
        config = configured_settings().models.get(sent.alias)
        if config is None:
            raise ConfigError(f"This project has no [models.{sent.alias}].")
        async with aclosing(build_model(sent.alias, config)) as model:
            body = model.prepare(request).body
    except TailraceError as error:
        return None, f"This is the request in no provider's format. {error.message}"
    if zlib.crc32(body) == sent.checksum:
        return body, None
    return body, (
        "This differs from what was sent, as its checksum shows. The messages are the same, but "
        f"[models.{sent.alias}] or Tailrace has changed, or the server had refused a field."
    )
