"""Shortening a conversation that crowds the model's window, or whose hold the run cannot afford."""

import math
from dataclasses import replace

from tailrace.driver.asking import ask_aside, output_cap, prepared, request_of
from tailrace.driver.shift import Shift
from tailrace.engine import fitting
from tailrace.errors import BudgetExceeded, ModelError
from tailrace.ports import Model, ModelCall
from tailrace_schemas import facts
from tailrace_schemas.conversation import UserMessage
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.money import to_usd

_SURELY_TOO_LONG = 1.3  # The estimate of a prompt's tokens errs high, but not by this much.
_CHARS_A_TOKEN = 3


async def was_shortened(shift: Shift, model: Model, call: ModelCall) -> bool:
    """Take one step towards a shorter request. False if this one is to be tried as it is."""
    state = shift.state
    window = state.context_window or model.capabilities.context_window
    room = math.inf if window is None else window - output_cap(shift, model)
    is_crowded = window is not None and call.input_tokens > room * fitting.CROWDED
    if not is_crowded and call.bound <= state.left:
        return False
    bare = model.prepare(replace(request_of(state), messages=[UserMessage(".")]))
    if bare.bound > state.left:
        return False  # No shortening would help, and the budget will say so.
    share = min(
        (room - bare.input_tokens) / max(1, call.input_tokens - bare.input_tokens),
        (state.left - bare.bound) / (call.bound - bare.bound)
        if call.bound > state.left
        else math.inf,
    )
    step = fitting.shorten(state, int(max(0, share) * sum(map(fitting.length, state.messages))))
    if isinstance(step, facts.ResultsStored):
        # Never to save money: the model could not afford the rest, and would answer without it.
        if is_crowded:
            shift.finished(step)
        return is_crowded
    cannot_fit = call.input_tokens > room * _SURELY_TOO_LONG
    if step and not shift.summary_failed and (piece := _sized(shift, model, step, room)):
        if await _is_affordable(shift, model, piece):
            await _summarise(shift, model, piece)
            return True
        if cannot_fit:
            raise BudgetExceeded(
                f"The conversation is too long for {model.name}, and the ${to_usd(state.left)} "
                "that the run has left would not pay for a summary and an answer."
            )
    if cannot_fit:
        cause = " The model gave no usable summary of it." if shift.summary_failed else ""
        raise ModelError(
            f"The conversation is too long for {model.name}, at about {call.input_tokens} tokens, "
            f"where {room} fit.{cause}",
            code=ErrorCode.CONTEXT_OVERFLOW,
        )
    return False


def _aside(shift: Shift, piece: fitting.Summarise, tokens: int) -> facts.Aside:
    return facts.Aside("summary", shift.phrases.summarise, piece.question(shift.phrases), tokens)


def _sized(
    shift: Shift, model: Model, piece: fitting.Summarise, room: float
) -> fitting.Summarise | None:
    """The piece, made smaller until it fits the window and, if it can, until its hold does too."""
    while True:
        aside = _aside(shift, piece, output_cap(shift, model))
        call = model.prepare(request_of(shift.state, aside))
        fits = call.input_tokens <= room
        if fits and call.bound <= shift.state.left:
            return piece
        if (smaller := piece.halved()) is None:
            return piece if fits else None
        piece = smaller


async def _is_affordable(shift: Shift, model: Model, piece: fitting.Summarise) -> bool:
    """Whether the rest of the summary is likely to leave enough for the call that it is for."""
    state = shift.state
    aside = _aside(shift, piece, piece.wanted_chars // _CHARS_A_TOKEN + 1)
    summarising = model.prepare(request_of(state, aside)).likely_cost * piece.pieces
    messages = fitting.with_summary(state, piece.messages, "s" * piece.wanted_chars)
    after = await prepared(model, replace(request_of(state), messages=messages), messages)
    return summarising + after.bound <= state.left


async def _summarise(shift: Shift, model: Model, piece: fitting.Summarise) -> None:
    if reply := await ask_aside(shift, model, _aside(shift, piece, output_cap(shift, model))):
        if summary := piece.outcome(reply, shift.phrases):
            shift.finished(summary)
        else:
            shift.summary_failed = True
