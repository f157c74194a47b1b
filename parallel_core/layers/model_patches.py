"""ComfyUI's model patches under a split: each is shown what it would see on one device. Exact.

Its arguments are gathered, it runs on every rank, and each rank keeps its share of the result.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ..comm.group import Group
from ..nested import Inputs
from ..plan import Parts, split
from .patch.bands import Bands
from .sequence.split_stack import SplitStacks
from .sequence.stack import Block
from .sequence.tokens import TEXT

BLOCKS = "dit"  # the site of patches that stand in for a transformer's block

Patch = Callable[..., Any]
Options = dict[str, Any]  # ComfyUI's `transformer_options`


@dataclass(frozen=True)
class Site:
    """A place where a model calls patches. A UNet's results mirror its first arguments.

    Attributes:
        banded: How many of the first arguments are feature maps, or their tokens.
        by_head: Whether the first three are queries, keys and values.
    """

    banded: int = 0
    by_head: bool = False


class PatchRejected(Exception):
    """A call cannot go on as it was sent. Its one argument is one of these."""

    CHANGES_SIZE = "changes the size of a feature map"
    MIXES_SAMPLES = "mixes the prompts of a batch"
    KEEPS_STATE = "keeps state from call to call, which ComfyUI would not get back"
    USES_RANDOMNESS = "draws random numbers, which would differ from ComfyUI's"


def model_patches_in(inputs: Inputs) -> list[tuple[str, Hashable, Patch]]:
    """A call's patches, each with its site and its place there."""
    options = inputs.get("transformer_options") or {}
    added = ((site, dict(enumerate(row))) for site, row in options.get("patches", {}).items())
    rows = [*added, *options.get("patches_replace", {}).items()]
    return [(site, key, patch) for site, row in rows for key, patch in row.items()]


def adapted(inputs: Inputs, adapt: Callable[[str, Any, Patch], Patch]) -> Inputs:
    """The call with `adapt(site, place, patch)` for each of its patches."""
    if not model_patches_in(inputs):
        return inputs
    options = dict(inputs["transformer_options"])
    options["patches"] = {
        site: [adapt(site, index, patch) for index, patch in enumerate(row)]
        for site, row in options.get("patches", {}).items()
    }
    options["patches_replace"] = {
        site: {key: adapt(site, key, patch) for key, patch in row.items()}
        for site, row in options.get("patches_replace", {}).items()
    }
    return inputs | {"transformer_options": options}


@contextmanager
def showing(options: Options, **changes: Callable[[Any], Any]) -> Iterator[None]:
    """Changes entries for a while, in place, as patches leave notes there for each other."""
    earlier = {name: options[name] for name in changes if name in options}
    options.update({name: changes[name](value) for name, value in earlier.items()})
    try:
        yield
    finally:
        options.update(earlier)


def on_all_heads(inputs: Inputs, sites: Mapping[str, Site], group: Group, parts: Parts) -> Inputs:
    def run(patch: Patch, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        shares, size = split(options["n_heads"], parts), options["dim_head"]
        widths = [len(share) * size for share in shares]
        own = shares[group.rank] or range(1)  # a rank that is left over repeats the first head
        qkv = (group.gather(t[..., : widths[group.rank]], 2, widths) for t in (query, key, value))
        return patch(*qkv, options)[..., own.start * size : own.stop * size].contiguous()

    if group.size == 1:
        return inputs
    return adapted(inputs, lambda site, _, p: partial(run, p) if sites[site].by_head else p)


def on_all_bands(inputs: Inputs, sites: Mapping[str, Site], group: Group, bands: Bands) -> Inputs:
    def extent(band: Tensor) -> tuple[int, list[int]]:
        """The axis of `[B, C, rows, W]` or `[B, tokens, C]` that is cut, and all bands' lengths."""
        if band.ndim == 3:
            return 1, bands.positions(band.shape[1])
        return 2, bands.heights_at(*band.shape[2:])

    def cut(result: Tensor, band: Tensor) -> Tensor:
        dim, sizes = extent(band)
        if result.shape[dim] != sum(sizes) or result.shape[3:] != band.shape[3:]:
            raise PatchRejected(PatchRejected.CHANGES_SIZE)
        return result.narrow(dim, sum(sizes[: group.rank]), sizes[group.rank])

    def whole_shape(shape: Sequence[int]) -> list[int]:
        return [*shape[:2], sum(bands.heights_at(*shape[2:])), shape[3]]

    def run(count: int, patch: Patch, *args: Any) -> Any:
        own = args[:count]
        distinct = {id(band): band for band in own if band is not None}
        wholes = {key: group.gather(band, *extent(band)) for key, band in distinct.items()}
        with showing(args[-1], activations_shape=whole_shape):
            output = patch(*(wholes.get(id(band)) for band in own), *args[count:])
        for key, band in distinct.items():  # it may have written into one, as into a skip
            band.copy_(cut(wholes[key], band))
        if isinstance(output, Tensor):
            return cut(output, own[0]).contiguous()
        pairs = zip(output, own, strict=False)
        results = (r if r is None else cut(r, band).contiguous() for r, band in pairs)
        return (*results, *output[count:])

    return adapted(
        inputs, lambda site, _, p: partial(run, sites[site].banded, p) if sites[site].banded else p
    )


def on_all_tokens(
    inputs: Inputs, sites: Mapping[str, Site], stacks: SplitStacks, blocks: Sequence[Block]
) -> Inputs:
    """For patches in a block's place. The block itself, if they call it, is split as ever."""

    def run(block: Block, patch: Patch, args: Inputs, extra: Inputs) -> Inputs:
        kinds = {"txt" if kind is TEXT else "img": kind for kind in block.streams.values()}

        def each(change: Callable[..., Tensor], streams: Inputs) -> Inputs:
            given = (name for name in kinds if streams[name] is not None)
            return streams | {name: change(streams[name], kinds[name]) for name in given}

        def cut(whole: Tensor, kind: Any) -> Tensor:
            if whole.shape[1] != tokens.lengths[kind]:
                raise PatchRejected(PatchRejected.CHANGES_SIZE)
            return tokens.cut(whole, kind, 1)

        def original_block(whole: Inputs) -> Inputs:
            with stacks.midway():
                own = extra["original_block"](given := each(cut, whole))
            output = each(stacks.gathered, own)
            in_place = (name for name in kinds if own[name] is given[name])  # as Flux's blocks do
            return output | {name: whole[name].copy_(output[name]) for name in in_place}

        if block.first:
            stacks.enter(block, dict(zip(block.streams, map(args.get, kinds), strict=True)))
        else:
            args = each(stacks.gathered, args)
        tokens = stacks.tokens
        span = [tokens.lengths[TEXT], args["img"].shape[1]]
        with showing(args.get("transformer_options", {}), img_slice=lambda _: span):
            output = each(cut, patch(args, extra | {"original_block": original_block}))
        if block.last:
            streams = stacks.leave(block, tuple(output[name] for name in kinds))
            return output | dict(zip(kinds, streams, strict=True))
        return output

    def adapt(site: str, step_info: Any, patch: Patch) -> Patch:
        if site != BLOCKS:
            return patch
        lists = list({id(block.streams): block.streams for block in blocks}.values())
        streams = dict(zip(("double_block", "single_block"), lists, strict=False)).get(step_info[0])
        found = dict(enumerate(block for block in blocks if block.streams is streams))
        return partial(run, found[step_info[1]], patch) if step_info[1] in found else patch

    return adapted(inputs, adapt)
