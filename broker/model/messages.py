"""An ending's message may hold the last line of the pilot's log, which only a token may read."""

import re

WITHHELD = "(shown only to a token)"
_LEAD_IN = ", with the message: "


def quoting(sentence: str, message: str | None) -> str:
    """The one way to put such a message in a sentence, so that `without_messages` finds it."""
    return f"{sentence}{_LEAD_IN}{message}" if message else sentence


def quoted(sentence: str) -> str:
    """The message that a sentence quotes, or else all of it."""
    return sentence.partition(_LEAD_IN)[2] or sentence


def without_messages(json: str) -> str:
    """Cuts each text of a JSON document off at the message that it quotes."""
    return re.sub(rf'{_LEAD_IN}(?:[^"\\]|\\.)*+', _LEAD_IN + WITHHELD, json)
