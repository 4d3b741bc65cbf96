"""Why a command failed. Each error's text is a sentence for an operator."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from heapq import nsmallest

from broker.store.database import StoreError


class CommandError(Exception):
    pass


class Invalid(CommandError):
    """The arguments are incomplete or contradict each other."""


class NeedsToken(CommandError):
    pass


class Forbidden(CommandError):
    pass


class NotFound(CommandError):
    pass


class Conflict(CommandError):
    """The broker's present state does not allow the command."""


class BadConfiguration(CommandError):
    pass


class BackendFailed(CommandError):
    pass


class Unavailable(CommandError):
    """The database fails, or the broker is not ready."""


@contextmanager
def needing_store() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise Unavailable(str(error)) from None


def closest(name: str, known: Iterable[str], cutoff: float) -> str | None:
    # difflib is too slow for thousands of names, so it gets those with the most similar letters.
    letters = set(name)
    likely = nsmallest(100, known, key=lambda each: (len(letters ^ set(each)), abs(len(each) - len(name))))
    return next(iter(get_close_matches(name[:300], likely, n=1, cutoff=cutoff)), None)


def unknown(what: str, name: str, known: Iterable[str]) -> NotFound:
    nearest = closest(name, known, cutoff=0.75)
    return NotFound(f"there is no {what} {name}" + (f"; did you mean {nearest}?" if nearest else ""))
