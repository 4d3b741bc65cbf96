"""Which of a limit's values binds at a time, and what a change makes of a limit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from math import inf
from typing import NamedTuple, Self

from broker.model.controls import IN_FILE, Override, end_of, signature
from broker.model.limits import BUDGET, LARGEST_LIMIT
from broker.model.recurrence import Recurrence

Value = int | Decimal | None  # None is no limit.

_TWO_WEEKS = 14 * 86400


def size(value: Value) -> Decimal | float:
    """For comparing limits: none is the highest."""
    return inf if value is None else value


@dataclass(frozen=True, slots=True)
class Limit:
    """One limit of one scope, as it binds at `now`.

    A timed override lies over recurring limits, those over a standing override, and that over the file.
    Where the windows of recurring limits overlap, the lowest binds.
    """

    in_file: Value
    layers: tuple[Override, ...] = ()  # The file's recurring limits, and then overrides, the longest first.
    now: float = 0

    @property
    def top(self) -> Override | None:
        """The layer that binds."""
        if not self.layers:
            return None
        plain = [each for each in self.layers if not each.every and end_of(each) > self.now]
        if plain and plain[-1].until is not None:
            return plain[-1]
        due = (each for every, each in self.recurring.items() if every.covers(self.now))
        return min(due, key=lambda each: size(each.value), default=plain[-1] if plain else None)

    @property
    def recurring(self) -> dict[Recurrence, Override]:
        return {each.every: each for each in self.layers if each.every and end_of(each) > self.now}

    @property
    def value(self) -> Value:
        if (top := self.top) is None:
            return self.in_file
        return top.value if top.value is None or top.key == BUDGET else int(top.value)

    @property
    def override(self) -> Override | None:
        """The operator's override that binds."""
        return top if (top := self.top) and top.who != IN_FILE else None

    @property
    def origin(self) -> str:
        if (top := self.top) is None:
            return "from the file"
        if top.who == IN_FILE:
            return f"from the file (every {top.every})"
        origin = f"override {signature(top)}"
        if top.until is not None and not self.recurring and (beneath := replace(self, now=top.until).top):
            origin += f"; then {'no limit' if beneath.value is None else beneath.value}, {signature(beneath)}"
        return origin

    def following(self) -> Self | None:
        """As it is when its value next changes by itself."""
        return next((each for each in self.ahead() if each.value != self.value), None)

    def ahead(self, until: float = inf) -> Iterator[Self]:
        """As it is now, and at each time before `until` at which a layer begins or ends."""
        # Between two ends every week is the same, so there is no need to look further than two.
        ends = sorted(each.until for each in self.layers if each.until is not None and each.until > self.now)
        for start, end in zip([self.now, *ends], [*ends, inf], strict=True):
            time = start
            while time < min(end, until, start + _TWO_WEEKS):
                yield (then := replace(self, now=time))
                time = min((every.next_edge(time) for every in then.recurring), default=inf)

    def replaced_by(self, new: Override, *, beneath: bool) -> Value:
        """The value that a new override takes the place of. `beneath` is as in `Controls.put`."""
        layers = [each for each in self.layers if each.until is None or not beneath]
        if new.every:
            if same := [each for each in layers if each.every == new.every]:
                return same[-1].value
            layers = [each for each in layers if each.until is None]
        if new.every or new.until is None:
            layers = [each for each in layers if not each.every]
        return replace(self, layers=tuple(layers)).value


class Step(NamedTuple):
    """A relative change, such as +20% or -5."""

    amount: Decimal
    percent: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([+-]\d{1,12}(?:\.\d{1,6})?)(%?)", text.replace(" ", ""), re.ASCII)
        if not match:
            raise ValueError(f'{text!r} is no relative change: write "+20%", "-20%", "+5" or "-5"')
        if match[2] and Decimal(match[1]) <= -100:
            raise ValueError(f"{text} leaves nothing: to block, set the limit to 0")
        return cls(Decimal(match[1]), bool(match[2]))

    def applied(self, key: str, value: Value) -> Value:
        """Rounded away from the old value, so that a small limit moves too. It never comes to block."""
        if value is None:
            return None
        unit = Decimal("0.01" if key == BUDGET else 1)
        exact = value + (value * self.amount / 100 if self.percent else self.amount)
        if exact > value:
            return max(value, min(exact, Decimal(LARGEST_LIMIT)).quantize(unit, ROUND_CEILING))
        return min(value, max(exact, unit).quantize(unit, ROUND_FLOOR)) if exact < value else value
