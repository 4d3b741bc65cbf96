"""What a child inherits. The rest of the daemon's environment may hold secrets."""

import ctypes
import os
from fnmatch import fnmatchcase

_PR_SET_DUMPABLE = 4
_FOR_ALL = ("HOME", "LANG", "LD_LIBRARY_PATH", "LOGNAME", "PATH", "TMPDIR", "TZ", "USER")
# These name the files of the caller's credentials. None holds a secret itself.
LOGIN_FILES = ("KRB5*", "X509_*", "XDG_RUNTIME_DIR")


def inherited(*patterns: str) -> dict[str, str]:
    """The variables that every child gets, and those whose names match a pattern."""
    allowed = (*_FOR_ALL, *patterns)
    return {name: value for name, value in os.environ.items() if any(fnmatchcase(name, p) for p in allowed)}


def conceal() -> None:
    """Closes this process's environment and memory in /proc to others of its account, such as pilots."""
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)
