"""Guards as an operator would write them."""

import asyncio
import threading

seen = []
released = threading.Event()


def codenames(check):
    seen.append(check)
    return [word for word in ("Bluebird", 'Red "Kite"') if word.split()[0] in check.text]


async def shouting(check):
    return check.text.isupper()


def broken(check):
    raise ValueError(check.text)


def forgetful(check):
    pass


def stuck(check):
    return not released.wait(60)


async def slow(check):
    await asyncio.Event().wait()


NAMES = ("codenames", "shouting", "broken", "forgetful", "stuck", "slow")
CUSTOM = {name: f"{__name__}:{name}" for name in NAMES}
