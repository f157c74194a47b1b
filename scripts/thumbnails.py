"""Draws each template's thumbnail, `workflows/NAME.jpg`, as a diagram of its split."""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import environment

if __name__ == "__main__":
    environment.enter()  # Pillow is there only inside the environment.

from PIL import Image, ImageDraw, ImageFont

Box = tuple[int, int, int, int]

# The template browser shows a square of at most 256 points, and crops 5% of each edge on hover.
SIZE = 512
_SUPERSAMPLING = 3  # Pillow's shapes have no smooth edges of their own.
_LEFT, _RIGHT = 40, SIZE - 40
_CENTRE = SIZE // 2
_TOP, _BOTTOM = 146, 326  # The work lies between these, and the cards below.

_BACKGROUND, _TEXT, _MUTED = "#1b2029", "#f4f6fa", "#aab4c4"
_CARD_COLOURS = ("#5aa9f0", "#f2a541")
_CARD_COLUMNS = ((_LEFT, _CENTRE - 8), (_CENTRE + 8, _RIGHT))

_SPLIT_NODES = {
    "DistriAutoParallel": "auto",
    "DistriPatchParallelSampler": "bands",
    "DistriSetSequenceParallel": "tokens",
    "DistriSetCFGParallel": "prompts",
    "DistriSetTPDegree": "weights",
    "DistriSetBatchParallel": "pictures",
}
_CAPTIONS = {
    "auto": "Distri chooses the split",
    "bands": "A band for each card",
    "tokens": "Two cards share each {result}",
    "prompts": "A prompt for each card",
    "weights": "Two cards pool their memory",
    "pictures": "Two cards share a batch",
}
_EXTRA_NODES = {
    "LoraLoaderModelOnly": "LoRA",
    "ControlNetLoader": "ControlNet",
    "HunyuanImageToVideo": "from a picture",
    "DistriFeatureCache": "cache",
    "DistriOffload": "offload",
    "VAEDecodeAudio": "sound",
    "LTXVAudioVAEDecode": "sound",
}


@dataclass(frozen=True)
class Subject:
    """All that a thumbnail shows of its template."""

    model: str
    split: str
    is_video: bool
    pictures: int
    labels: list[str]


def subject_of(template: Path) -> Subject:
    """Read the model and the exactness from the template's note, and the rest from its API twin."""
    nodes = _read(template)["nodes"]
    (note,) = [node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote"]
    twin = _read(template.parent / "api" / template.name).values()
    inputs = {node["class_type"]: node["inputs"] for node in twin}
    (split,) = [word for name, word in _SPLIT_NODES.items() if name in inputs]
    heading = note.splitlines()[0].removeprefix("## ")
    return Subject(
        model=re.split(r",| (?:on|in|from|with) ", heading)[0],
        split=split,
        is_video="SaveVideo" in inputs,
        pictures=max(values.get("batch_size", 1) for values in inputs.values()),
        labels=[
            "approximate" if "**approximate**" in note.lower() else "exact",
            *(word for name, word in _EXTRA_NODES.items() if name in inputs),
        ],
    )


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


class _Canvas:
    """Takes coordinates of the finished thumbnail, and draws larger."""

    def __init__(self) -> None:
        self._image = Image.new("RGB", (SIZE * _SUPERSAMPLING,) * 2, _BACKGROUND)
        self._draw = ImageDraw.Draw(self._image)

    def box(self, box: Box, fill: str, outline: str | None = None, radius: int = 6) -> None:
        large = [_SUPERSAMPLING * edge for edge in box]
        width = _SUPERSAMPLING * 4
        self._draw.rounded_rectangle(large, _SUPERSAMPLING * radius, fill, outline, width)

    def text(self, x: int, y: int, text: str, size: int, fill: str, anchor: str = "mm") -> None:
        """Write in the font that comes with Pillow, so that every machine draws the same."""
        font = ImageFont.load_default(_SUPERSAMPLING * size)
        self._draw.text((_SUPERSAMPLING * x, _SUPERSAMPLING * y), text, fill, font, anchor)

    def finished(self) -> Image.Image:
        return self._image.reduce(_SUPERSAMPLING)


def _grid(box: Box, columns: int, rows: int, gap: int) -> list[Box]:
    """Cut `box` into equal cells, row by row."""
    left, top, right, bottom = box
    xs = [left + (right - left + gap) * i // columns for i in range(columns + 1)]
    ys = [top + (bottom - top + gap) * i // rows for i in range(rows + 1)]
    return [
        (xs[i], ys[j], xs[i + 1] - gap, ys[j + 1] - gap)
        for j in range(rows)
        for i in range(columns)
    ]


def _share_out(canvas: _Canvas, cells: list[Box], labels: tuple[str, ...] = ()) -> None:
    """Colour the first half of the cells as the first card, and the rest as the second."""
    for index, cell in enumerate(cells):
        canvas.box(cell, _CARD_COLOURS[2 * index // len(cells)])
    for (left, top, right, bottom), label in zip(cells, labels, strict=False):
        canvas.text((left + right) // 2, (top + bottom) // 2, label, 34, _BACKGROUND)


def _draw_work(canvas: _Canvas, subject: Subject) -> None:
    whole = (_LEFT, _TOP, _RIGHT, _BOTTOM)
    square = (_CENTRE - 90, _TOP, _CENTRE + 90, _BOTTOM)
    match subject.split:
        case "auto":
            choices = _grid((_LEFT, _TOP + 25, _RIGHT, _BOTTOM - 25), 3, 1, 21)
            for box, (columns, rows) in zip(choices, [(1, 2), (4, 4), (2, 1)], strict=True):
                _share_out(canvas, _grid(box, columns, rows, 4))
        case "bands":
            _share_out(canvas, _grid(square, 1, 2, 5))
        case "tokens" if subject.is_video:
            _draw_film(canvas)
        case "tokens":
            _share_out(canvas, _grid(square, 6, 6, 4))
        case "prompts":
            _share_out(canvas, _grid(whole, 2, 1, 16), ("prompt", "negative"))
        case "weights":
            for (left, right), colour in zip(_CARD_COLUMNS, _CARD_COLOURS, strict=True):
                for layer in _grid((left, _TOP, right, _BOTTOM), 1, 4, 6):
                    canvas.box(layer, colour)
                    canvas.text((left + right) // 2, layer[1] + 19, "half a layer", 26, _BACKGROUND)
        case "pictures":
            cells = _grid((_LEFT, _TOP + 42, _RIGHT, _BOTTOM - 42), subject.pictures, 1, 16)
            _share_out(canvas, cells, tuple(str(index + 1) for index in range(len(cells))))


def _draw_film(canvas: _Canvas) -> None:
    canvas.box((_LEFT, _TOP + 8, _RIGHT, _BOTTOM - 8), "#39424f")
    for top in (_TOP + 18, _BOTTOM - 32):
        for hole in _grid((_LEFT + 10, top, _RIGHT - 10, top + 14), 14, 1, 12):
            canvas.box(hole, _BACKGROUND, radius=3)
    _share_out(canvas, _grid((_LEFT + 10, _TOP + 42, _RIGHT - 10, _BOTTOM - 42), 4, 1, 8))


def _draw_cards(canvas: _Canvas) -> None:
    top, bottom = _BOTTOM + 22, _BOTTOM + 86
    middle = (top + bottom) // 2
    for index, ((left, right), colour) in enumerate(zip(_CARD_COLUMNS, _CARD_COLOURS, strict=True)):
        canvas.box((left + 30, bottom - 4, left + 120, bottom + 9), colour, radius=2)
        canvas.box((left, top, right, bottom), _BACKGROUND, colour)
        canvas.box((left + 16, middle - 20, left + 56, middle + 20), _BACKGROUND, colour, 20)
        canvas.box((left + 30, middle - 6, left + 42, middle + 6), colour)
        canvas.text(left + 74, middle, f"Card {index + 1}", 32, _TEXT, "lm")


def draw(subject: Subject) -> Image.Image:
    canvas = _Canvas()
    caption = _CAPTIONS[subject.split].format(result="video" if subject.is_video else "picture")
    canvas.text(_LEFT, 76, subject.model, 46, _TEXT, "ls")
    canvas.text(_LEFT, 120, caption, 31, _MUTED, "ls")
    _draw_work(canvas, subject)
    _draw_cards(canvas)
    canvas.text(_LEFT, 468, ", ".join(subject.labels), 29, _MUTED, "ls")
    return canvas.finished()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for template in sorted(environment.ROOT.glob("workflows/*.json")):
        thumbnail = template.with_suffix(".jpg")
        subject = subject_of(template)
        # The tests tell an outdated thumbnail by its comment, since pixels vary with Pillow.
        draw(subject).save(thumbnail, subsampling=0, optimize=True, comment=repr(subject))
        print(f"Wrote {thumbnail}")


if __name__ == "__main__":
    main()
