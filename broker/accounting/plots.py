"""Small SVG plots, and the HTML page that holds them. The page has no script and fetches nothing."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from markupsafe import Markup

LEFT, RIGHT, TOP, BOTTOM = 64, 544, 14, 250  # The data's area, inside the frame that page.html draws.
_RECT = Markup(
    '<rect x="{:.1f}" y="{:.1f}" width="{:.2f}" height="{:.1f}" class="s{}" opacity="{:.2f}">'
    "<title>{}</title></rect>"
)

Series = Mapping[str, Sequence[float]]


class Plot(NamedTuple):
    title: str
    x: str  # The axes' titles.
    y: str
    shapes: Sequence[Markup] = ()
    legend: Sequence[str] = ()


def bars(title: str, labels: Sequence[str], series: Series, x: str, y: str) -> Plot:
    """One bar for each label and series, side by side."""
    if not labels or not series:
        return Plot(title, x, y)
    shapes, scale = _y_axis(series)
    slot = (RIGHT - LEFT) / len(labels)
    width = min(slot * 0.84 / len(series), 48)
    for index, (name, values) in enumerate(series.items()):
        for at, (label, value) in enumerate(zip(labels, values, strict=True)):
            left, height = LEFT + slot * (at + 0.5) + width * (index - len(series) / 2), value * scale
            tip = f"{label}: {_number(value)} {name}"
            shapes.append(_RECT.format(left, BOTTOM - height, width, height, index % 6, 1, tip))
    return Plot(title, x, y, shapes + _x_labels(labels), list(series))


def lines(title: str, xs: Sequence[float], series: Series, x: str, y: str) -> Plot:
    """One line for each series, over ascending `xs`."""
    if not xs or not series:
        return Plot(title, x, y)
    shapes, scale = _y_axis(series)
    span = xs[-1] - xs[0] or 1
    for index, values in enumerate(series.values()):
        points = " ".join(
            f"{LEFT + (at - xs[0]) / span * (RIGHT - LEFT):.1f},{BOTTOM - value * scale:.1f}"
            for at, value in zip(xs, values, strict=True)
        )
        shapes.append(Markup('<polyline class="s{}" points="{}"/>').format(index % 6, points))
    for step in range(5):
        shapes.append(_text(LEFT + (RIGHT - LEFT) * step / 4, BOTTOM + 18, _number(xs[0] + span * step / 4)))
    return Plot(title, x, y, shapes, list(series))


def heat_map(
    title: str, columns: Sequence[str], rows: Sequence[str], counts: Counter[tuple[int, int]], x: str, y: str
) -> Plot:
    """`counts` is by column and row."""
    if not counts:
        return Plot(title, x, y)
    width, height = (RIGHT - LEFT) / len(columns), (BOTTOM - TOP) / len(rows)
    shapes = [_text(LEFT - 8, BOTTOM - height * (at + 0.5) + 4, row, "end") for at, row in enumerate(rows)]
    most = math.log(max(counts.values()) + 1)
    for (column, row), count in sorted(counts.items()):
        shade = 0.1 + 0.9 * math.log(count + 1) / most
        tip = f"{columns[column]} {x}, {rows[row]}: {count:,}"
        left, top = LEFT + width * column, BOTTOM - height * (row + 1)
        shapes.append(_RECT.format(left + 1, top + 1, width - 2, height - 2, 0, shade, tip))
        if width >= 34 and height >= 14:
            style = "count dark" if shade > 0.6 else "count"
            shapes.append(_text(left + width / 2, top + height / 2 + 4, _number(count), style=style))
    return Plot(title, x, y, shapes + _x_labels(columns))


def page(
    title: str, subtitle: str, plots: Sequence[Plot], table: Sequence[Sequence[str]], **more: object
) -> str:
    """A table's first row is its heading. `more` may give `notes`, `text_columns`, and `tables` by title."""
    from jinja2 import Environment, PackageLoader

    environment = Environment(loader=PackageLoader("broker.accounting"), autoescape=True, trim_blocks=True)
    template = environment.get_template("page.html")
    return template.render(title=title, subtitle=subtitle, plots=plots, table=table, **more)


def _number(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size:
            return f"{value / (1e3 if letter == 'k' else size):.4g}{letter}"
    return f"{value:.5g}"


def _y_axis(series: Series) -> tuple[list[Markup], float]:
    """Grid lines at round values, and the height of the value 1."""
    highest = max(map(max, series.values())) or 1
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= highest)
    if highest >= 1:
        step = max(step, 1)
    steps = math.ceil(highest / step)
    shapes = []
    for at in range(steps + 1):
        level = BOTTOM - (BOTTOM - TOP) * at / steps
        shapes.append(Markup('<path class="rule" d="M{} {:.1f}H{}"/>').format(LEFT, level, RIGHT))
        shapes.append(_text(LEFT - 8, level + 4, _number(step * at), "end"))
    return shapes, (BOTTOM - TOP) / (step * steps)


def _x_labels(labels: Sequence[str]) -> list[Markup]:
    slot = (RIGHT - LEFT) / len(labels)
    every = math.ceil((max(map(len, labels)) * 6.5 + 6) / slot)
    return [_text(LEFT + slot * (at + 0.5), BOTTOM + 18, labels[at]) for at in range(0, len(labels), every)]


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> Markup:
    shape = Markup('<text x="{:.1f}" y="{:.1f}" text-anchor="{}" class="{}">{}</text>')
    return shape.format(x, y, anchor, style, text)
