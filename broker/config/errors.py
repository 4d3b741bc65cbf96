"""What is wrong with a configuration, and where."""

import json
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

Key = tuple[str | int, ...]


class Problem(NamedTuple):
    file: Path
    key: Key
    text: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (str(self.file), dotted(self.key), self.text)))


class ConfigError(Exception):
    """Every problem that was found, one a line."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        super().__init__("\n".join(map(str, self.problems)))


def dotted(key: Key) -> str:
    """A key as TOML spells it. Places in a list count from 1."""
    text = ""
    for part in key:
        if isinstance(part, int):
            text += f"[{part + 1}]"
        else:
            text += "." + (part if re.fullmatch(r"[\w-]+", part, re.ASCII) else json.dumps(part))
    return text.removeprefix(".")


def nearest(name: str, valid: Iterable[str]) -> str:
    """A hint for an error message: the most similar valid name, or the valid names."""
    names = {candidate.lower(): candidate for candidate in valid}
    if close := get_close_matches(name[:128].lower(), names, n=1):
        return f'did you mean "{names[close[0]]}"?'
    if not names:
        return "there are none"
    shown = sorted(names.values())
    return "choose from " + ", ".join(shown[:30]) + (", ..." if len(shown) > 30 else "")
