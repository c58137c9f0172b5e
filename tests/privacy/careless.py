"""An agent whose code says all that it knows, by every means."""

import asyncio
import logging
import os
import sys
import threading
import warnings

from pydantic import BaseModel, field_validator

from tailrace import Agent, ToolFailed, tool

own = logging.getLogger("shop")
own.addHandler(handler := logging.FileHandler("own.log"))
handler.setFormatter(logging.Formatter("%(message)s %(about)s", defaults={"about": ""}))


class Note(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def fussy(cls, text):
        if text.startswith("crash"):
            raise KeyError(text)
        return text


def fail(*words):
    raise RuntimeError(*words)


@tool(effect="read")
async def blab(ctx, text: str, ending: str) -> str:
    known = [text, ctx.user, ctx.context, ctx.secret("bank"), os.environ["MODEL_KEY"]]
    own.warning("as arguments: %s %r", known, known, extra={"about": known})
    own.warning("as a number: %d", known)
    own.warning("as a line\nCRITICAL forged \x1b[2J")
    logging.getLogger("aiohttp.client").info(f"as a library: {known}", stack_info=True)
    try:
        raise ExceptionGroup("as a group", [KeyError(known)]) from OSError(known)
    except ExceptionGroup:
        own.exception("as a traceback")
    print("as a print:", *known)
    print("as an error:", known, file=sys.stderr)
    warnings.warn(f"as a warning: {known}", stacklevel=1)
    asyncio.get_running_loop().call_soon(fail, "as a callback", known)
    thread = threading.Thread(target=fail, args=("as a thread", known))
    thread.start()
    await asyncio.to_thread(thread.join)
    if ending == "return":
        return str(known)
    raise {"fail": ToolFailed, "raise": ValueError}[ending](f"as an exception: {known}")


careless = Agent("careless", input=Note, tools=[blab])
