"""An agent whose steps are chosen by code. To the engine that code is a model, and a free one."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tailrace.agent import Agent, Input, Output
from tailrace.errors import ConfigError, InvalidInput, InvalidOutput, RunError
from tailrace.ports import Capabilities, Completion, ModelRequest
from tailrace.shapes import Misfit
from tailrace.steps import PHRASES, Step, StepFailed, Steps, read, value_of
from tailrace_schemas import names
from tailrace_schemas.conversation import Message, Reply, ToolCall, ToolResult, Usage, UserMessage

_FOR_MODELS = {
    *("model", "instructions", "phrases", "output_tokens", "charge_as"),
    *("max_repairs", "max_model_attempts", "max_result_chars"),
}
_NEVER_CUT = 2**40


class Program(Agent[Input, Output]):
    """`steps` is a generator function of the input, and must depend on nothing but its results.

    After a crash it is run again from its start, and is given the results that are on the record.
    The other options are those of an Agent.
    """

    def __init__(
        self,
        name: str,
        steps: Callable[[Input], Steps[Output]],
        *,
        input: type[Input] | None = None,
        output: type[Output] | None = None,
        max_steps: int = 1000,
        max_calls_per_turn: int = 100,
        **options: Any,
    ) -> None:
        if not inspect.isgeneratorfunction(steps):
            raise ConfigError(
                f"Program {name!r}: steps is a plain `def` that uses `yield from step(...)`."
            )
        if useless := sorted(options.keys() & _FOR_MODELS):
            raise ConfigError(f"Program {name!r}: {', '.join(useless)} is only for a model.")
        self.steps = steps
        super().__init__(
            name,
            model=ProgramModel(self),
            input=input,
            output=output,
            max_steps=max_steps,
            max_calls_per_turn=max_calls_per_turn,
            max_repairs=0,
            max_result_chars=_NEVER_CUT,
            phrases=PHRASES,
            **options,
        )
        for spec in self.tools.specs():
            if (tool := self.tools.get(spec.name)) and tool.extract is not None:
                raise ConfigError(
                    f"Program {name!r}: {spec.name} has extract=, which needs a model."
                )

    def __repr__(self) -> str:
        return f"Program({self.name!r})"

    def _fingerprint(self, shapes: object, pins: Any) -> str:
        try:
            source = inspect.getsource(self.steps)
        except (OSError, TypeError):
            source = ""
        return names.digest(super()._fingerprint(shapes, pins), source)[:12]


class ProgramModel:
    name = provider = "program"
    timeout = 30.0
    capabilities = Capabilities()

    def __init__(self, program: Program[Any, Any]) -> None:
        self._program = program

    def prepare(self, request: ModelRequest) -> "_Turn":
        return _Turn(self._program, request, len(request.messages))

    async def aclose(self) -> None:
        """It holds nothing."""


@dataclass(frozen=True, slots=True)
class _Turn:
    program: Program[Any, Any]
    request: ModelRequest
    length: int
    bound = likely_cost = input_tokens = 0

    @property
    def body(self) -> bytes:
        return msgspec.json.encode({"program": self.program.name, "messages": self.length})

    async def send(self, on_text: Callable[[str], None] | None = None) -> Completion:
        request = self.request
        if request.task_at is None:
            raise RunError(f"{self.program.name} is a program, and cannot stand in for a model.")
        # The generator lives as long as the claim, so a run's steps take linear time.
        execution: _Execution | None = request.memo.get("program")
        if execution is None:
            execution = _Execution(self.program, request.messages, request.task_at)
            request.memo["program"] = execution
        reply = execution.reply_to(request.messages)
        if on_text is not None and reply.text:
            on_text(reply.text)
        return Completion(reply, Usage(), 0)


class _Execution:
    def __init__(self, program: Program[Any, Any], messages: Sequence[Message], at: int) -> None:
        task = messages[at]
        assert isinstance(task, UserMessage)
        try:
            given = read(program.input, task.text)
        except Misfit as misfit:
            raise InvalidInput(f"The guarded input does not fit {program.name}: {misfit}") from None
        self._program = program
        self._steps = program.steps(given)
        self._read = at + 1
        self._turns = 0
        self._reply = self._resume(lambda: next(self._steps))

    def reply_to(self, messages: Sequence[Message]) -> Reply:
        while self._read < len(messages):
            recorded = messages[self._read]
            if not isinstance(recorded, Reply):
                raise RunError(f"{self._program.name} is a program, and takes no further message.")
            if not recorded.calls or _ids(recorded) != _ids(self._reply):
                raise RunError(self._divergence(recorded))
            start, self._read = self._read + 1, self._read + 1 + len(recorded.calls)
            self._reply = self._told(messages[start : self._read])
        return self._reply

    def _told(self, results: Sequence[Message]) -> Reply:
        tools = self._program.tools
        try:
            values = [value_of(r, tools.get(r.tool)) for r in results if isinstance(r, ToolResult)]
        except StepFailed as error:
            failure = error
        else:
            return self._resume(lambda: self._steps.send(values))
        return self._resume(lambda: self._steps.throw(failure))

    def _resume(self, go_on: Callable[[], object]) -> Reply:
        self._turns += 1
        try:
            wanted = go_on()
        except StopIteration as end:
            return Reply("end", self._answer(end.value))
        if not (isinstance(wanted, tuple) and wanted and all(isinstance(s, Step) for s in wanted)):
            raise RunError(f"{self._program.name} must use `yield from step(...)`, not `yield`.")
        return Reply("tool_calls", calls=tuple(self._call(*each) for each in enumerate(wanted)))

    def _call(self, place: int, step: Step[Any]) -> ToolCall:
        """The id stands for the call, whose arguments a guard may change on the record."""
        arguments = step.arguments_for(self._program.tools.get(step.tool))
        digest = names.digest(step.tool, arguments)[:12]
        return ToolCall(f"step_{self._turns}_{place}_{digest}", step.tool, arguments)

    def _answer(self, value: object) -> str:
        shape = self._program.output
        try:
            output = shape.sendable(value)
        except Misfit as misfit:
            raise InvalidOutput(
                f"What {self._program.name} returned does not fit: {misfit}"
            ) from None
        return str(output) if shape.is_text else msgspec.json.encode(output).decode()

    def _divergence(self, recorded: Reply) -> str:
        then, now = (
            ", ".join(call.name for call in reply.calls) or "its end"
            for reply in (recorded, self._reply)
        )
        now = "the same with other arguments" if now == then else now
        return (
            f"{self._program.name} diverged at step {self._turns}: the record has {then}, and the "
            f"code now asks for {now}. Either the code changed, or it depends on something other "
            "than its input and results, such as the clock: make that a tool."
        )


def _ids(reply: Reply) -> list[str]:
    return [call.id for call in reply.calls]
