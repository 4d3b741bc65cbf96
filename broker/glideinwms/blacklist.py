"""An entry's `nodes.blacklist`. Operators edit it in place, so the broker only makes it and adds to it."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from broker.glideinwms import workdir

NAME = "nodes.blacklist"
CHECKER = Path(__file__).with_name("check_blacklist.sh")
_EMPTY = (
    b"# Pilots of this entry give up on these nodes. One name or address a line, as in 'wn7.example.org'\n"
)
_WRITING = threading.Lock()


def make(folder: Path, former: Sequence[Path]) -> None:
    """Make it if it is missing, and add the list of each former folder of the entry, once."""
    with _WRITING:
        if not os.path.lexists(folder / NAME):
            workdir.write(folder / NAME, _EMPTY, 0o644)
        for old in former:
            if (old / NAME).exists() and not _marker(folder, old).exists():
                # A later name has taken this list, and operators may since have struck nodes from it.
                if not any(
                    _marker(other, old).exists() and not _marker(old, other).exists() for other in former
                ):
                    _add(folder / NAME, (old / NAME).read_bytes())
                _marker(folder, old).touch()


def copy_back(folder: Path, old: Path) -> None:
    """Add to the former folder's list what the entry's own has gained since it took that list over."""
    with _WRITING:
        if _marker(folder, old).exists():
            _add(old / NAME, (folder / NAME).read_bytes())


def _marker(folder: Path, old: Path) -> Path:
    return folder / f".has_blacklist_of_{old.name}"


def _add(path: Path, content: bytes) -> None:
    known = path.read_bytes()
    lines = set(known.splitlines())
    if new := [line for line in content.splitlines() if line not in lines]:
        with path.open("ab") as file:
            file.write(b"\n" * (not known.endswith(b"\n")) + b"\n".join(new) + b"\n")
