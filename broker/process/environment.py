"""A child process dies with the daemon, and inherits few variables, since others may be secrets."""

import ctypes
import os
import signal
from collections.abc import Callable
from fnmatch import fnmatchcase

_prctl = ctypes.CDLL(None).prctl
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE = 1, 4
_FOR_ALL = ("HOME", "LANG", "LD_LIBRARY_PATH", "LOGNAME", "PATH", "TMPDIR", "TZ", "USER")
# These variables name credential files, but hold no secret themselves.
LOGIN_FILES = ("KRB5*", "X509_*", "XDG_RUNTIME_DIR")


def inherited(*patterns: str) -> dict[str, str]:
    """The variables that every child gets, and those whose names match a pattern."""
    allowed = (*_FOR_ALL, *patterns)
    return {name: value for name, value in os.environ.items() if any(fnmatchcase(name, p) for p in allowed)}


def conceal() -> None:
    """Closes this process's environment and memory in /proc to others of its account, such as pilots."""
    _prctl(_PR_SET_DUMPABLE, 0)


def dies_with_parent(by: signal.Signals = signal.SIGKILL) -> Callable[[], None]:
    """A `preexec_fn`. Start the child from the event loop's thread: the kernel watches the thread.

    A child that outlived the daemon could submit a batch after its successor had found it missing.
    """
    parent = os.getpid()

    def tie() -> None:
        _prctl(_PR_SET_PDEATHSIG, by)
        if os.getppid() != parent:
            os._exit(1)

    return tie
