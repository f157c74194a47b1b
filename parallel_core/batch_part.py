"""A call's batch as a grid of prompts by pictures, and the part of it that one replica computes.

ComfyUI puts all pictures of one prompt side by side, and then those of the next. Batch parallel
divides the columns of that grid, and CFG parallel its rows:

                picture 0   picture 1 | picture 2
    positive    sample 0    sample 1  | sample 2
    negative    sample 3    sample 4  | sample 5
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import nested


class BatchPart(NamedTuple):
    """Some `prompts` and `pictures` of a batch that has `all_prompts` by `all_pictures` samples."""

    prompts: range
    pictures: range
    all_prompts: int
    all_pictures: int

    @property
    def size(self) -> int:
        return len(self.prompts) * len(self.pictures)

    @property
    def batch_size(self) -> int:
        return self.all_prompts * self.all_pictures

    def view_in(self, whole: Tensor) -> Tensor:
        """This part of `[batch_size, ...]`, as a view `[prompts, pictures, ...]`."""
        grid = whole.unflatten(0, (self.all_prompts, self.all_pictures))
        return grid[
            self.prompts.start : self.prompts.stop, self.pictures.start : self.pictures.stop
        ]

    @property
    def is_contiguous(self) -> bool:
        """Whether its samples are neighbours in the batch, so that `take` need not copy them."""
        return len(self.prompts) == 1 or len(self.pictures) == self.all_pictures

    def take(self, whole: Tensor) -> Tensor:
        """Cut a tensor that has one entry per sample. Any other broadcasts, and stays whole."""
        if whole.shape[:1] != (self.batch_size,):
            return whole
        own = self.view_in(whole).flatten(0, 1)
        return own if self.is_contiguous else own.contiguous()


def join_parts(results: Mapping[BatchPart, object]) -> Any:
    """Put the results of all parts of a batch back into the order of its samples."""
    if len(results) == 1:
        return next(iter(results.values()))

    def join(tensors: tuple[Tensor, ...]) -> Tensor:
        rows: dict[int, dict[int, Tensor]] = {}
        for part, tensor in zip(results, tensors, strict=True):
            row = rows.setdefault(part.prompts.start, {})
            row[part.pictures.start] = tensor.unflatten(0, (len(part.prompts), -1))
        joined = [torch.cat(_in_order(row), dim=1) for row in _in_order(rows)]
        return torch.cat(joined).flatten(0, 1)

    columns = zip(*map(nested.tensors, results.values()), strict=True)
    return nested.unflatten(nested.tree_spec(next(iter(results.values()))), map(join, columns))


def _in_order(by_start: Mapping[int, Any]) -> list[Any]:
    return [by_start[start] for start in sorted(by_start)]
