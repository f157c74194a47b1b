"""Draws the panels of scaling.py as SVG, in middle tones that suit light and dark pages."""

import math
from collections.abc import Iterator, Sequence

# A panel has a line of speed-ups for each link, and for whether approximate plans are allowed.
Panel = dict[tuple[str, bool], list[float]]

_INK, _COLOURS = "#768390", ("#768390", "#2f81f7", "#1a9e6e", "#d9730d")
_LEFT, _PITCH, _WIDTH, _TOP, _HEIGHT = 40, 220, 180, 88, 300


def draw(panels: dict[str, Panel], cards: Sequence[int], note: str) -> str:
    title = "Speed-up over one card: projected, not measured"
    links = dict.fromkeys(link for panel in panels.values() for link, _ in panel)
    colours = dict(zip(links, _COLOURS, strict=True))
    parts = [f"<title>{title}</title>", _text(16, 26, title, "start", 17)]
    parts.append(_text(16, 46, note, "start"))
    for index, (name, panel) in enumerate(panels.items()):
        parts += _panel(_LEFT + index * _PITCH, name, panel, cards, colours)
    keys = [(link, colour, False) for link, colour in colours.items()]
    for index, (label, colour, dashed) in enumerate(
        [*keys, ("displaced (approximate)", _INK, True)]
    ):
        x, y = _LEFT + index * 160, _TOP + _HEIGHT + 60
        parts += [
            _line([(x, y), (x + 28, y)], colour, dashed),
            _text(x + 36, y + 4, label, "start"),
        ]
    box = f"0 0 {_LEFT + len(panels) * _PITCH - 20} {_TOP + _HEIGHT + 80}"
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" font-family="sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])


def _panel(
    left: int, name: str, panel: Panel, cards: Sequence[int], colours: dict[str, str]
) -> Iterator[str]:
    """Both axes are logarithmic. Below the stronger line, one card is faster."""

    def point(count: float, gain: float) -> tuple[float, float]:
        across, up = (math.log(value, cards[-1]) for value in (count, gain))
        # The factor leaves space for speed-ups down to a quarter.
        return left + _WIDTH * across, _TOP + _HEIGHT * (1 - up) * 0.6

    yield _text(left + _WIDTH / 2, _TOP - 14, name, size=13)
    yield _text(left + _WIDTH / 2, _TOP + _HEIGHT + 34, "cards")
    for gain in (0.25, 0.5, *cards):
        y = point(1, gain)[1]
        yield _line([(left, y), (left + _WIDTH, y)], _INK, width=0.9 if gain == 1 else 0.3)
        yield _text(left - 6, y + 4, str(gain), "end")
    for count in cards:
        yield _text(point(count, 1)[0], _TOP + _HEIGHT + 18, str(count))
    for (link, dashed), gains in panel.items():
        points = list(map(point, cards, gains))
        yield _line(points, colours[link], dashed)
        for x, y in points[1:]:
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colours[link]}"/>'


def _line(
    points: list[tuple[float, float]], colour: str, dashed: bool = False, width: float = 1.8
) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    style = f'stroke="{colour}" stroke-width="{width}"'
    if dashed:
        style += ' stroke-dasharray="5 4"'
    return f'<polyline points="{path}" fill="none" {style}/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", size: int = 12) -> str:
    style = f'font-size="{size}" text-anchor="{anchor}" fill="{_INK}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{text}</text>'
