"""Runs a command where the broker's state and secrets cannot be seen: `hide.py VIEW COMMAND...`.

VIEW is a JSON file with the paths that are `hidden`, and those within them that are `shown` all the same.
It runs as a script, so it imports the standard library alone. It needs no privilege, only user namespaces,
which also keep the command out of /proc/PID/environ and /proc/PID/root of the account's other processes.
"""

import ctypes
import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

_NEW_USER_AND_MOUNT_NAMESPACES = 0x10000000 | 0x20000
_BIND_WITH_SUBMOUNTS = 0x1000 | 0x4000
_NOT_STARTED = 126
_libc = ctypes.CDLL(None, use_errno=True)


def _check(status: int, what: object) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(what))


def _enter_namespaces() -> None:
    """The user and group ids stay the same."""
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(_NEW_USER_AND_MOUNT_NAMESPACES), "a new user namespace")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _bind(source: str, target: Path) -> None:
    _check(_libc.mount(os.fsencode(source), bytes(target), None, _BIND_WITH_SUBMOUNTS, None), target)


def _existing(paths: Sequence[str]) -> list[Path]:
    """Each folder comes before what is in it."""
    return sorted({Path(path).resolve() for path in paths if os.access(path, os.F_OK)})


def hide(hidden: Sequence[str], shown: Sequence[str]) -> None:
    _enter_namespaces()
    here = Path.cwd()
    own = _existing([*shown, str(here)])
    covered = [path for path in _existing(hidden) if path not in own]
    kept = {path: os.open(path, os.O_PATH) for path in own if any(map(path.is_relative_to, covered))}
    folders = {path for path in (*covered, *kept) if path.is_dir()}
    with tempfile.NamedTemporaryFile(dir=here) as empty:
        for path in set(covered) - folders:
            _bind(empty.name, path)
    for path in covered:
        if path in folders and path.exists():  # Else a folder above it is covered already.
            _check(_libc.mount(b"hidden", bytes(path), b"tmpfs", 0, b"mode=700,size=64m"), path)
    for path, original in kept.items():
        (path if path in folders else path.parent).mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch()
        _bind(f"/proc/self/fd/{original}", path)
    os.chdir(here)  # The old working directory is below the mounts, so `..` would reach hidden files.
    _enter_namespaces()  # Mounts that come from an outer namespace cannot be undone, even by root.


def main() -> None:
    view, *command = sys.argv[1:]
    try:
        hide(**json.loads(Path(view).read_bytes()))
    except OSError as error:
        print(f"cannot hide the broker's state: {error}", file=sys.stderr)
        sys.exit(_NOT_STARTED)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
