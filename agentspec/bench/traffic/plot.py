"""Plots running totals by turn, as SVG."""

import math
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

_WIDTH = 480
_HEIGHT = 320
_LEFT = 60
_RIGHT = 456
_TOP = 60
_BOTTOM = 276
_COLOURS = ("#047857", "#64748b")


class PlotPanel(NamedTuple):
    title: str
    lines: dict[str, list[float]]


def plot(panels: list[PlotPanel]) -> bytes:
    width = _WIDTH * max(1, len(panels))
    size = {"width": str(width), "height": str(_HEIGHT), "viewBox": f"0 0 {width} {_HEIGHT}"}
    svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font: 12px sans-serif")
    _add(svg, "rect", width="100%", height="100%", fill="white")
    for index, panel in enumerate(panels):
        _draw(_add(svg, "g", transform=f"translate({index * _WIDTH})"), panel)
    return bytes(tostring(svg, encoding="utf-8"))


def _draw(group: Element, panel: PlotPanel) -> None:
    turns = max(map(len, panel.lines.values()))
    ticks = _ticks(max(line[-1] for line in panel.lines.values()))

    def x(turn: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * turn / turns, 1)

    def y(amount: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * amount / ticks[-1], 1)

    _add(group, "text", panel.title, x=_LEFT, y=24, font_size=15, font_weight="bold")
    for tick in ticks:
        _add(group, "line", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick), stroke="#e3e6ec")
        _add(group, "text", f"{tick:g}", x=_LEFT - 8, y=y(tick) + 4, text_anchor="end")
    for turn in sorted({0, turns // 2, turns}):
        _add(group, "text", str(turn), x=x(turn), y=_BOTTOM + 18, text_anchor="middle")
    _add(group, "text", "Turns", x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 36, text_anchor="middle")
    for index, ((name, line), colour) in enumerate(zip(panel.lines.items(), _COLOURS, strict=False)):
        points = " ".join(f"{x(turn)},{y(amount)}" for turn, amount in enumerate([0, *line]))
        _add(group, "polyline", points=points, fill="none", stroke=colour, stroke_width=2.5)
        decimals = 1 if line[-1] >= 10 else 3
        legend = f"\N{BLACK SQUARE} {name}: {line[-1]:,.{decimals}f}"
        _add(group, "text", legend, x=_LEFT + 160 * index, y=44, fill=colour)


def _ticks(highest: float) -> list[float]:
    """Return round numbers from 0 to just past `highest`."""
    unit = 10 ** math.floor(math.log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    element = SubElement(parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
    element.text = text
    return element
