"""Whom a message mentions."""

import re

# Not within a word or an address. A name may hold dots and an @, but cannot end with one.
_MENTION = re.compile(r"(?<![\w@./+-])@([\w.+@-]+)")


def mentioned(text: str) -> list[str]:
    """Each name once, in order. Whether it is anyone's is for the room to say."""
    return list(dict.fromkeys(found.rstrip(".@") for found in _MENTION.findall(text)))
