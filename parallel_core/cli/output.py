"""Writes a picture, or the frames of a video."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

_PICTURES, _VIDEOS = (".png", ".jpg", ".jpeg", ".webp"), (".webp", ".gif", ".mp4")


def check(path: Path, is_video: bool) -> None:
    """Refuse a path that could not be written, before any time is spent on the picture."""
    kinds = _VIDEOS if is_video else _PICTURES
    if path.suffix.lower() not in kinds:
        raise ValueError(
            f"--output {path}: this model makes {'a video' if is_video else 'a picture'}. End the "
            f"name in one of: {', '.join(kinds)}."
        )
    if path.suffix.lower() == ".mp4" and not importlib.util.find_spec("av"):
        raise ValueError(f"--output {path}: mp4 needs PyAV. Run `pip install av`, or write .webp.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"--output {path}: name a file in a folder that you can write to.")


def numbered(path: Path, count: int) -> list[Path]:
    """The files for so many pictures. A single one keeps the name as it is."""
    if count == 1:
        return [path]
    return [path.with_stem(f"{path.stem}-{number}") for number in range(1, count + 1)]


def write(path: Path, frames: Sequence["Image"], fps: int) -> None:
    if path.suffix.lower() == ".mp4":
        _write_mp4(path, frames, fps)
    elif len(frames) == 1:
        frames[0].save(path, quality=95)
    else:
        duration = round(1000 / fps)
        frames[0].save(
            path, save_all=True, append_images=frames[1:], quality=90, duration=duration, loop=0
        )


def _write_mp4(path: Path, frames: Sequence["Image"], fps: int) -> None:
    import av

    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=fps, options={"crf": "18"})
        stream.width, stream.height = (side + side % 2 for side in frames[0].size)
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
