"""SVG plots, built as elements so that every name stays text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement

Points = Sequence[tuple[float, float]]
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 230, 56, 16, 10, 40
_COLOURS = ("#2f6fde", "#e07b12", "#1f9d6b", "#c2408f", "#7a5cd6", "#7d8794")
_LARGEST = 1e300


def add(parent: Element, tag: str, text: str | None = None, **attributes: Any) -> Element:
    """`class_` and `text_anchor` stand for `class` and `text-anchor`."""
    spelled = {name.rstrip("_").replace("_", "-"): value for name, value in attributes.items()}
    child = SubElement(
        parent,
        tag,
        {name: f"{value:.1f}" if isinstance(value, float) else str(value) for name, value in spelled.items()},
    )
    child.text = text
    return child


class _Axis:
    """Round numbers that span the values."""

    def __init__(self, values: Sequence[float], first: float, last: float) -> None:
        low, high = min(values), max(values)
        if high - low <= 1e-9 * abs(high) + 1e-300:
            low, high = low - (abs(low) / 10 or 1) * (low != 0), high + (abs(high) / 10 or 1)
        unit = 10 ** math.floor(math.log10((high - low) / 7))
        self._step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 7.001 >= high - low)
        self.ticks: list[float] = [
            n * self._step for n in range(math.floor(low / self._step + 1e-6), math.ceil(high / self._step - 1e-6) + 1)
        ]
        self._first, self._last = first, last

    def place(self, value: float) -> float:
        return self._first + (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]) * (self._last - self._first)

    def label(self, tick: float) -> str:
        scale, suffix = next(
            (each for each in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if 2 * each[0] <= self.ticks[-1] < 1e4 * each[0]),
            (1, ""),
        )
        return f"{tick / scale:.7g}{suffix * bool(tick)}"


def _figure(parent: Element, title: str, height: int) -> tuple[Element, Element]:
    figure = add(parent, "figure")
    add(figure, "h2", title)
    return figure, add(figure, "svg", viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=title)


def line_plot(
    parent: Element,
    title: str,
    lines: Mapping[str, Points],
    x_label: str,
    *,
    from_zero: bool = False,
    marks: Sequence[float] = (),
    diagonal: bool = False,
    note: str = "",
) -> None:
    """Draws nothing if there are no points. `marks` are upright lines."""
    shown = {name: kept for name, points in lines.items() if (kept := [p for p in points if abs(p[1]) < _LARGEST])}
    if not shown:
        return
    figure, svg = _figure(parent, title, _HEIGHT)
    xs, ys = ([point[axis] for points in shown.values() for point in points] for axis in (0, 1))
    xs, ys = ([*xs, *ys, 0.0],) * 2 if diagonal else ([*xs, *marks], ys + [0.0] * from_zero)
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    x, y = _Axis(xs, _LEFT, right), _Axis(ys, bottom, _TOP)
    for tick in y.ticks:
        add(svg, "line", x1=_LEFT, x2=right, y1=y.place(tick), y2=y.place(tick), class_="grid")
        add(svg, "text", y.label(tick), x=_LEFT - 6, y=y.place(tick) + 4, text_anchor="end")
    for tick in x.ticks:
        add(svg, "text", x.label(tick), x=x.place(tick), y=bottom + 16, text_anchor="middle")
    add(svg, "text", x_label, x=(_LEFT + right) / 2, y=_HEIGHT - 5, text_anchor="middle")
    for mark in marks:
        add(svg, "line", x1=x.place(mark), x2=x.place(mark), y1=_TOP, y2=bottom, class_="mark")
    if diagonal:
        add(svg, "line", x1=_LEFT, x2=right, y1=bottom, y2=_TOP, class_="guide")
    caption = add(figure, "figcaption")
    for (name, points), colour in zip(shown.items(), _COLOURS, strict=False):
        places = [(x.place(a), y.place(b)) for a, b in points]
        add(svg, "polyline", points=" ".join(f"{a:.1f},{b:.1f}" for a, b in places), stroke=colour)
        for a, b in places if len(places) <= 30 else ():
            add(svg, "circle", cx=a, cy=b, r=2.5, fill=colour)
        if len(shown) > 1:
            add(caption, "span", f"● {name}", style=f"color: {colour}")
    add(caption, "span", note)


def bar_plot(parent: Element, title: str, amounts: Mapping[str, float], note: str) -> None:
    """Each amount as a share of all."""
    if total := sum(amounts.values()):
        figure, svg = _figure(parent, title, 36 * len(amounts) + 8)
        for row, (name, amount) in enumerate(sorted(amounts.items(), key=lambda pair: -pair[1])):
            top, width = 8 + 36 * row, (_WIDTH - 130) * amount / total
            add(svg, "text", name, x=78, y=top + 16, text_anchor="end")
            add(svg, "rect", x=84, y=top, width=float(width), height=24, rx=3, fill=_COLOURS[0])
            add(svg, "text", f"{amount / total:.0%}", x=90 + float(width), y=top + 16)
        add(figure, "figcaption", note)
