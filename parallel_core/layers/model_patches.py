"""ComfyUI's model patches under a split: each is shown what it would see on one device. Exact.

A model patch is a node's callback, which a model finds in its `transformer_options`. Its arguments
are gathered, it runs on every rank, and each rank keeps its own part of the result.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ..comm.group import Group
from ..nested import Inputs
from ..plan import Parts, split
from .patch.bands import Bands
from .sequence.split_stack import SplitStacks
from .sequence.stack import Block, with_tuples, without_tuples
from .sequence.tokens import IMAGE, SIDE, TEXT, Kind

BLOCKS = "dit"  # This is ComfyUI's site for the model patches that replace a transformer's block.

ModelPatch = Callable[..., Any]
Options = dict[str, Any]  # This is ComfyUI's `transformer_options`.


@dataclass(frozen=True, kw_only=True)
class BlockSite:
    """The names by which a model calls the model patches that replace its blocks.

    Attributes:
        lists: The name of each list of blocks, in the order in which the lists run. A model patch
            is keyed by `(name, index)`.
        streams: The key of each kind of stream, in a model patch's arguments and in its result.
            The items of a tuple go as `img.0` and `img.1`.
        image_range: The option that says where the image starts and ends in a joint stream.
    """

    lists: tuple[str, ...]
    streams: Mapping[Kind, str]
    image_range: str


@dataclass(frozen=True, kw_only=True)
class Site:
    """A place where a model calls model patches. In a UNet they return their first arguments anew.

    Attributes:
        banded: How many of the first arguments are feature maps, or their tokens.
        tokens: For a site within a transformer's block, the keys that hold the image's tokens,
            in the keywords, in a dict of arguments and in the result.
        between_blocks: Whether the model calls it after each block, with that block's result.
        shared: The keys in a dict of arguments whose one entry serves all samples of the batch.
        heads: The layer's number of heads, if its options tell that and no argument has heads.
        by_head: Whether the first three arguments are queries, keys and values.
        blocks: How the model patches are called, if they replace a transformer's blocks.
    """

    banded: int = 0
    tokens: tuple[str, ...] = ()
    between_blocks: bool = False
    shared: tuple[str, ...] = ()
    heads: int | None = None
    by_head: bool = False
    blocks: BlockSite | None = None


class PatchRejected(Exception):
    """A model patch has done something that a split cannot reproduce, so the call is given up.

    Its text is a reason, such as those below. In a message it follows the name of a node.

    Attributes:
        question: With `NEEDS_VAE`, what the host must compute before it sends the call again.
    """

    CHANGES_SIZE = "changes the size of a feature map"
    MIXES_SAMPLES = "mixes the prompts of a batch"
    KEEPS_STATE = "keeps state from call to call, which ComfyUI would not get back"
    USES_RANDOMNESS = "draws random numbers, which would differ from ComfyUI's"
    READS_OPTION = "reads the option "  # The option's key follows.
    # The host answers this one, and shows it only when it gives up.
    NEEDS_VAE = "needs the VAE again and again within one call"

    def __init__(self, reason: str, question: Any = None) -> None:
        super().__init__(reason)
        self.question = question


def model_patches_in(inputs: Inputs) -> list[tuple[str, Hashable, ModelPatch]]:
    """Return each model patch of a call as (its site, its key or index there, the function)."""
    options = inputs.get("transformer_options") or {}
    added = ((site, dict(enumerate(row))) for site, row in options.get("patches", {}).items())
    rows = [*added, *options.get("patches_replace", {}).items()]
    return [(site, key, function) for site, row in rows for key, function in row.items()]


def sites_in(inputs: Inputs, sites: Mapping[str, Site]) -> list[Site]:
    """Return those of the model's `sites` at which the call has a model patch."""
    return [sites[site] for site, *_ in model_patches_in(inputs) if site in sites]


def adapted(inputs: Inputs, adapt: Callable[[str, Hashable, ModelPatch], ModelPatch]) -> Inputs:
    """Return the call with `adapt(site, key, model_patch)` in place of each model patch."""
    if not model_patches_in(inputs):
        return inputs
    options = dict(inputs["transformer_options"])
    options["patches"] = {
        site: [adapt(site, index, function) for index, function in enumerate(row)]
        for site, row in options.get("patches", {}).items()
    }
    options["patches_replace"] = {
        site: {key: adapt(site, key, function) for key, function in row.items()}
        for site, row in options.get("patches_replace", {}).items()
    }
    return inputs | {"transformer_options": options}


@contextmanager
def changed_options(options: Options, **changes: Callable[..., object]) -> Iterator[None]:
    """Within the block, replace each named option that is present by `change(value)`.

    The dictionary is changed in place, because model patches leave notes in it for each other.
    """
    earlier = {name: options[name] for name in changes if name in options}
    options.update({name: changes[name](value) for name, value in earlier.items()})
    try:
        yield
    finally:
        options.update(earlier)


def on_all_heads(inputs: Inputs, sites: Mapping[str, Site], group: Group, parts: Parts) -> Inputs:
    """Under tensor parallel, show all heads to the model patches that replace an attention."""

    def run(
        model_patch: ModelPatch, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        heads, size = split(options["n_heads"], parts), options["dim_head"]
        widths = [len(own) * size for own in heads]
        own = heads[group.rank] or range(1)  # A rank that has no head repeats the first.
        if query.shape[-1] != len(own) * size:
            raise ValueError(
                "A node replaces this model's attention, which tensor parallel cannot serve while "
                "it keeps heads together for a ConvRot file. Use an fp8 file, or another split."
            )
        qkv = (group.gather(t[..., : widths[group.rank]], 2, widths) for t in (query, key, value))
        return model_patch(*qkv, options)[..., own.start * size : own.stop * size].contiguous()

    def tell_heads(heads: int, model_patch: ModelPatch, *args: object, **kwargs: Any) -> object:
        with changed_options(kwargs["extra_options"], n_heads=lambda _: heads):
            return model_patch(*args, **kwargs)

    def adapt(site: str, _: Hashable, model_patch: ModelPatch) -> ModelPatch:
        if heads := sites[site].heads:
            return partial(tell_heads, heads, model_patch)
        return partial(run, model_patch) if sites[site].by_head else model_patch

    return inputs if group.size == 1 else adapted(inputs, adapt)


def on_all_bands(inputs: Inputs, sites: Mapping[str, Site], group: Group, bands: Bands) -> Inputs:
    """Under patch parallel, show whole feature maps to a UNet's model patches."""

    def extent(band: Tensor) -> tuple[int, list[int]]:
        """Return the cut axis of `[B, C, rows, W]` or `[B, tokens, C]`, and all bands' lengths."""
        if band.ndim == 3:
            return 1, bands.positions(band.shape[1])
        return 2, bands.heights_at(*band.shape[2:])

    def cut(result: Tensor, band: Tensor) -> Tensor:
        dim, lengths = extent(band)
        if result.shape[dim] != sum(lengths) or result.shape[3:] != band.shape[3:]:
            raise PatchRejected(PatchRejected.CHANGES_SIZE)
        return result.narrow(dim, sum(lengths[: group.rank]), lengths[group.rank])

    def whole_shape(shape: Sequence[int]) -> list[int]:
        return [*shape[:2], sum(bands.heights_at(*shape[2:])), shape[3]]

    def run(count: int, model_patch: ModelPatch, *args: Any) -> object:
        own = args[:count]
        distinct = {id(band): band for band in own if band is not None}
        wholes = {key: group.gather(band, *extent(band)) for key, band in distinct.items()}
        with changed_options(args[-1], activations_shape=whole_shape):
            output = model_patch(*(wholes.get(id(band)) for band in own), *args[count:])
        # The model patch may have written into an argument, such as a skip connection.
        for key, band in distinct.items():
            band.copy_(cut(wholes[key], band))
        if isinstance(output, Tensor):
            return cut(output, own[0]).contiguous()
        pairs = zip(output, own, strict=False)
        results = (r if r is None else cut(r, band).contiguous() for r, band in pairs)
        return (*results, *output[count:])

    def adapt(site: str, _: Hashable, model_patch: ModelPatch) -> ModelPatch:
        count = sites[site].banded
        return partial(run, count, model_patch) if count else model_patch

    return adapted(inputs, adapt)


def on_all_tokens(
    inputs: Inputs, sites: Mapping[str, Site], stacks: SplitStacks, blocks: Sequence[Block]
) -> Inputs:
    """Under a split of the tokens, show all of them to model patches in a block or in its place.

    If a model patch calls the block, the block still runs on this rank's tokens alone.
    """

    def run(
        names: BlockSite, block: Block, model_patch: ModelPatch, args: Inputs, extra: Inputs
    ) -> Inputs:
        kinds = {names.streams[kind]: kind for kind in block.streams.values()}

        def map_streams(change: Callable[[Tensor, Kind], Tensor], streams: Inputs) -> Inputs:
            given = (name for name in kinds if streams[name] is not None)
            return streams | {name: change(streams[name], kinds[name]) for name in given}

        def cut(whole: Tensor, kind: Kind) -> Tensor:
            if kind is not SIDE and block.stack.flat(whole, kind).shape[1] != tokens.lengths[kind]:
                raise PatchRejected(PatchRejected.CHANGES_SIZE)
            return stacks.cut(whole, kind)

        def original_block(whole: Inputs) -> Inputs:
            whole = without_tuples(whole, kinds)
            given = map_streams(cut, whole)
            with stacks.inside_model_patch():
                own = without_tuples(extra["original_block"](with_tuples(given)), kinds)
            output = map_streams(stacks.gathered, own)
            # A block that writes into its arguments must seem to do so to the model patch too.
            in_place = (name for name in kinds if own[name] is given[name])
            return with_tuples(
                output | {name: whole[name].copy_(output[name]) for name in in_place}
            )

        args = without_tuples(args, kinds)
        if stacks.begins_at(block):
            stacks.enter(block, dict(zip(block.streams, map(args.get, kinds), strict=True)))
        else:
            args = map_streams(stacks.gathered, args)
        tokens = stacks.tokens
        image_range = [tokens.lengths[TEXT], block.stack.flat(args[names.streams[IMAGE]]).shape[1]]
        options = args.get("transformer_options", {})
        with changed_options(options, **{names.image_range: lambda _: image_range}):
            output = model_patch(with_tuples(args), extra | {"original_block": original_block})
        output = map_streams(cut, without_tuples(output, kinds))
        if stacks.ends_at(block):
            streams = stacks.leave(block, tuple(output[name] for name in kinds))
            output |= dict(zip(kinds, streams, strict=True))
        return with_tuples(output)

    def adapt(site: str, key: Hashable, model_patch: ModelPatch) -> ModelPatch:
        if site in sites and sites[site].tokens:
            return partial(_within_block, sites[site], stacks, model_patch)
        names = sites.get(site, Site()).blocks
        if names is None or (block := _by_key(names, blocks).get(key)) is None:
            return model_patch
        return partial(run, names, block, model_patch)

    return adapted(inputs, adapt)


@torch.compiler.disable
def _within_block(
    site: Site, stacks: SplitStacks, model_patch: ModelPatch, *args: Any, **kwargs: Any
) -> object:
    """Run a model patch whose arguments hold tokens, as `[B, tokens, ...]`, on all of them."""
    current = stacks.current
    tables = {id(own): whole for whole, own in current.arguments.values()}  # RoPE's is one.
    gathered: dict[int, tuple[Tensor, Tensor]] = {}

    def whole_of(own: Tensor) -> object:
        if id(own) not in tables and id(own) not in gathered:
            gathered[id(own)] = (own, stacks.gathered_along_tokens(own))
        return tables[id(own)] if id(own) in tables else gathered[id(own)][1]

    def cut(whole: Tensor) -> Tensor:
        if known := [own for table, own in current.arguments.values() if table is whole]:
            return cast(Tensor, known[0])
        is_grid = list(whole.shape[1:-1]) == list(current.grid)
        flat = whole.flatten(1, -2) if is_grid else whole
        if flat.shape[1] != current.tokens.lengths[IMAGE]:
            raise PatchRejected(PatchRejected.CHANGES_SIZE)
        own = current.tokens.cut(flat, IMAGE, 1)
        return current.stack.shaped(own, whole) if is_grid else own

    def mapped(change: Callable[[Tensor], object], named: object) -> Any:
        if not isinstance(named, dict):
            return named
        return named | {k: change(named[k]) for k in site.tokens if named.get(k) is not None}

    positional = [*map(whole_of, args[: site.banded]), *args[site.banded :]]
    output = model_patch(*(mapped(whole_of, a) for a in positional), **mapped(whole_of, kwargs))
    for own, whole in gathered.values():  # The model patch may have written into an argument.
        own.copy_(cut(whole))
    return cut(output) if isinstance(output, Tensor) else mapped(cut, output)


def _by_key(names: BlockSite, blocks: Sequence[Block]) -> dict[Hashable, Block]:
    """Key each block as the model patch that would replace it is keyed: `(list, index)`."""
    lists: dict[str, list[Block]] = {}
    for block in blocks:
        lists.setdefault(block.list_name, []).append(block)
    return {
        (name, index): block
        for name, members in zip(names.lists, lists.values(), strict=False)
        for index, block in enumerate(members)
    }
