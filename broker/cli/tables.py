"""Prints lists of the API's replies as tables."""

from collections.abc import Callable, Sequence

from broker.cli.common import print_table
from broker.cli.remote import Json

Column = str | Callable[[Json], object]
_TIMES = {"at", "created", "expires", "listed_at", "renews", "runs_out", "start", "until"}


def when(time: str | None) -> str | None:
    """A time of the API, as the daemon's sentences spell it."""
    return time and f"{time[:10]} {time[11:19]} UTC"


def table(items: Sequence[Json], headings: str, *, gap: bool = True, **computed: Column) -> None:
    """Each heading is a key of the items, unless `computed` gives another key or a function for it."""

    def cell(item: Json, column: Column) -> object:
        if callable(column):
            return column(item)
        return when(item[column]) if column in _TIMES else item[column]

    if not items:
        return
    if gap:
        print()
    keys = headings.split()
    rows = [[cell(item, computed.get(key, key)) for key in keys] for item in items]
    print_table([key.upper().replace("SUB_", "SUB-").replace("_", " ") for key in keys], rows)


def named_items(by_name: Json) -> list[Json]:
    return [each | {"name": name} for name, each in by_name.items()]


def print_limits(limits: Sequence[Json]) -> None:
    timed = " next" if any(each["next"] for each in limits) else ""
    table(
        limits, f"scope limit value used{timed} origin", limit="key", value=_limit, next=_next, origin=_origin
    )
    recurring = [limit | each for limit in limits for each in limit["recurring"]]
    headings = "recurs_at limit value every until by reason"
    table(recurring, headings, recurs_at="scope", limit="key", value=_value, by="who")


def print_budgets(budgets: Sequence[Json]) -> None:
    headings = "budget value used unit period runs_out renews origin"
    table(budgets, headings, budget="scope", value=_limit, origin=_origin)


def print_closures(closures: Sequence[Json]) -> None:
    def kind(each: Json) -> object:
        more = ", drained ahead" * each["drain_ahead"] + ", running too" * each["remove_running"]
        more += ", retiring" * each["retire"] + (f" by {when(each['deadline'])}" if each["deadline"] else "")
        more += f", every {each['every']}" if each["every"] else ""
        more += f" until {when(each['series_until'])}" if each["series_until"] else ""
        return each["kind"] + more

    shown = [each | {"from": when(each["start"])} for each in closures]
    table(shown, "closed kind from until by reason", closed="scope", kind=kind, by="who")


def print_requests(requests: Sequence[Json]) -> None:
    table(requests, "client entry idle total source expires")


def or_none(limit: object) -> object:
    return "none" if limit is None else limit


def _limit(limit: Json) -> object:
    return or_none(limit["limit"])


def _value(override: Json) -> object:
    return or_none(override["value"])


def _next(limit: Json) -> str | None:
    return limit["next"] and f"{_limit(limit['next'])} at {when(limit['next']['at'])}"


def _origin(limit: Json) -> str:
    in_file = f" (the file has {or_none(limit['in_file'])})" if limit["override"] else ""
    return f"{limit['origin']}{in_file}"
