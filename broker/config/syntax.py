"""Explains common TOML syntax errors. The line is never quoted, since it may hold a secret."""

import re

_MISTAKES = {
    r"\r.": "its lines end in a bare carriage return; save it with Unix or Windows line ends",
    r"^\s*```": "remove the ``` line",
    "[\u2018\u2019\u201c\u201d\u201e]": 'it has typographic quotes; write "',
    "[\u00a0\u2000-\u200b\u202f\u3000]": "it has a no-break or other special space; write a plain one",
    r"^\s*(//|;)": "a comment starts with #",
    r"^\s*[\w.-]+\s*:": "write key = value",
    r"\{[^}]*$": "a { } table must end on its line; give a longer one a [header] of its own",
    r",\s*\}": "no comma may come before }",
    r"^\s*\[[^\]\"']*[@:+]": 'put a name with any of @:+ in quotes, as in [clients."a@b"]',
    r"=\s*(True|False|TRUE|FALSE|(?i:yes|no|on|off))\s*([,}#]|$)": "write true or false, in lower case",
    r"=\s*(?!true\b|false\b)([A-Za-z/]|\d[\d.]*\s*[A-Za-z])": "put text, durations and sizes in quotes",
}

# Closing quotes are optional, so that no text is scanned twice.
_PART = r"""(?:[A-Za-z0-9_-]++|"(?:[^"\\\n]++|\\.)*+"?+|'[^'\n]*+'?+)"""
_NO_KEY = "|".join((r'"""(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{0,5}', r"'''(?:[^']++|'(?!''))*+'{0,5}", "#.*"))


def line_of_long_key(text: str, most_parts: int) -> int | None:
    """tomllib's time and memory grow with the square of a key's parts, so it must not see a long key."""
    further = rf"(?:[ \t]*+\.[ \t]*+{_PART})"
    for match in re.finditer(rf"{_NO_KEY}|{_PART}{further}{{0,{most_parts - 1}}}+({further})?", text):
        if match[1]:
            return text.count("\n", 0, match.start()) + 1
    return None


def explained(error: str, text: str) -> str:
    """The parser's message, and the likely cause where one is known."""
    position = re.search(r"\(at line (\d+)", error)
    line = text.split("\n")[int(position[1]) - 1 if position else -1]
    # Text in quotes or in a comment cannot be the cause.
    code = re.sub(r"""("[^"]*"|'[^']*')|#[^\r]*""", lambda match: '""' if match[1] else "", line[:1000])
    if error.startswith("Cannot "):  # A key or table that is there twice.
        return f"{error}: each key and table may be written only once"
    cause = next((cause for pattern, cause in _MISTAKES.items() if re.search(pattern, code)), None)
    return f"{error}: {cause}" if cause else error
