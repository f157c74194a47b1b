"""Finds the cuts for tensor parallel, from which linears feed which within a block.

A linear is a column if its output reaches nothing but rows, and a row if it reads nothing but
columns. Each rule is then tried: a copy of the block is cut by it, and must run on the meta device.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from .. import nested
from ..comm.group import Group
from ..layers.tensor.sharding import Sharding, width_of
from ..overrides import Overrides
from ..planning.meta import META, is_linear, meta_linear
from ..policies.inferred import InferredShard
from .recorder import record_block
from .recording import ARGUMENT, BlockCall, BlockTrace

# A modulation makes at least a shift, a scale and a gate for each channel that it reads.
_MODULATION_FACTOR = 3
# An attribute that has one of these in its name is a width, even if it equals the number of heads.
_WIDTH_WORDS = ("dim", "size", "channel", "feature")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def infer_shards(network: nn.Module, calls: Sequence[BlockCall]) -> list[InferredShard]:
    """Return the rules that hold for the blocks of these `calls`, and for all of their classes."""
    distinct = list({id(call.trace): call for call in calls if call.trace.attentions}.values())
    rules: list[InferredShard] = []
    cut: set[nn.Module] = set()  # A class may occur in several places, and no layer is cut twice.
    for call in distinct:
        for columns, rows in _groups(call.trace):
            if any(call.module.get_submodule(path) in cut for path in (*columns, *rows)):
                continue
            for rule in _candidates(call, columns, rows):
                if (layers := _layers_cut(rule, network, distinct)) and not layers & cut:
                    rules.append(rule)
                    cut |= layers
                    break
    return rules and rules + _modulations(distinct, cut)


def _groups(trace: BlockTrace) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the columns and the rows of each attention or MLP."""
    returned = frozenset().union(*trace.output_sources)
    columns = {p for p, call in trace.linears.items() if p not in returned and not call.is_joined}
    # A linear that feeds anything but a row is no column, which may rule out further rows in turn.
    while True:
        rows, remaining = {}, set(columns)
        for path, call in trace.linears.items():
            feeding = {source for source in call.sources if not source.startswith(ARGUMENT)}
            # An argument such as a rotary table may enter, but not the residual stream.
            if feeding and feeding <= remaining and not call.sources & returned:
                rows[path] = feeding
                remaining.discard(path)
            else:
                remaining -= feeding
        if remaining == columns:
            break
        columns = remaining
    # Rows that share a column, directly or through other rows, belong to one attention or MLP.
    while rows:
        members = set(next(iter(rows.values())))
        for _ in rows:
            members = members.union(*(feeding for feeding in rows.values() if feeding & members))
        own = [path for path, feeding in rows.items() if feeding & members]
        rows = {path: feeding for path, feeding in rows.items() if path not in own}
        yield [path for path in trace.linears if path in members], own


def _candidates(call: BlockCall, columns: list[str], rows: list[str]) -> Iterator[InferredShard]:
    """Yield the rules that might cut these layers, the plainest first."""
    block, trace = call.module, call.trace
    sizes = {path: _column_segments(call, path) for path in columns}
    sizes |= {p: list(trace.linears[p].joined) or [_width(block, p, 1)] for p in rows}
    rule = InferredShard(
        of=type(block).__name__,
        columns=columns,
        rows=rows,
        # The number of equal segments also fits a block of this class that has another width.
        segments={path: len(own) if len(set(own)) == 1 else own for path, own in sizes.items()},
    )
    attention = next((a for a in trace.attentions if a.sources & set(columns)), None)
    heads, head_size = attention.query[2:] if attention else (0, 0)
    spanning = [
        path
        for path, (sources, width) in trace.norms.items()
        if sources & set(columns) and width > head_size
    ]
    rule = replace(rule, norms=spanning)
    if attention is None:
        if not _is_per_sample(trace, rows[0]):  # Otherwise it is not worth an all-reduce.
            yield rule
        return
    widths = {width for own in sizes.values() for width in (*own, sum(own))} - {head_size}
    for owners in _owners(block, [*columns, *rows]):
        numbers = {
            f"{path}.{name}".lstrip("."): value
            for path in owners
            for name, value in vars(block.get_submodule(path)).items()
            if type(value) is int
        }
        counts = [
            path
            for path, value in numbers.items()
            if _counts_heads(path.rpartition(".")[2]) and heads % max(value, 1) == 0 and value > 1
        ]
        if not counts:
            continue
        # With grouped heads the unit is a key head, together with the query heads that share it.
        units = min(counts, key=numbers.__getitem__)
        counts.remove(units)
        inner = [p for p, value in numbers.items() if value in widths and p not in (units, *counts)]
        yield replace(rule, units=units, counts=counts)
        yield replace(rule, units=units, counts=counts + inner)
        if len(owners) == 1 and owners[0]:
            owner = type(block.get_submodule(owners[0])).__name__
            yield replace(rule, units=units, counts=counts, narrowed=columns[0]).within(
                owners[0], owner
            )


def _counts_heads(name: str) -> bool:
    return ("head" in name or "group" in name) and not any(word in name for word in _WIDTH_WORDS)


def _width(block: nn.Module, path: str, dim: int) -> int:
    return width_of(block.get_submodule(path), dim)


def _column_segments(call: BlockCall, path: str) -> list[int]:
    """A fused layer's segments show in where the block slices its output."""
    edges = sorted(call.trace.linears[path].edges | {0, _width(call.module, path, 0)})
    return [stop - start for start, stop in pairwise(edges)]


def _owners(block: nn.Module, layers: Sequence[str]) -> Iterator[list[str]]:
    """Yield the modules that may count these layers' heads: their parents, then all above too."""
    parents: dict[str, None] = {}
    above: dict[str, None] = {}
    for layer in layers:
        parts = layer.split(".")
        paths = [".".join(parts[:depth]) for depth in range(len(parts))]
        paths = [p for p in paths if not isinstance(block.get_submodule(p), _CONTAINERS)]
        parents[paths[-1]] = None
        above |= dict.fromkeys(paths)
    yield list(parents)
    if above.keys() != parents.keys():
        yield list(above)


def _layers_cut(
    rule: InferredShard, network: nn.Module, calls: Sequence[BlockCall]
) -> set[nn.Module]:
    """Return what `rule` cuts, if it fits every module of its class and their blocks still run."""
    try:
        specs = Sharding(network, [rule.shard()], 0, 2).specs
        for call in calls:
            if any(type(module).__name__ == rule.of for module in call.module.modules()):
                _run_cut(rule, call)
    except Exception:  # A wrong cut may fail in any way.
        return set()
    return {layer for layer, _ in specs}


def _run_cut(rule: InferredShard, call: BlockCall) -> None:
    """Run a copy of a block as the smaller of two ranks would. Raise if its shapes go wrong."""
    block = _copy_on_meta(call.module)
    sharding = Sharding(block, [rule.shard()], 1, 2)
    sharding.install(Group(), Overrides())
    sharding.cut_weights()
    cut, whole = record_block(block, call), call.trace

    def shapes(trace: BlockTrace) -> list[object]:
        attentions = [(a.query[:2], a.key[:2], a.query[3], a.key[3]) for a in trace.attentions]
        return [*attentions, *(tensor.shape for tensor in nested.tensors(trace.output))]

    if shapes(cut) != shapes(whole):
        raise ValueError("the cut changes more than the number of heads")


def _copy_on_meta(module: nn.Module) -> nn.Module:
    """Copy the layers and their settings, but no weight, and no method set on an instance."""
    copied = copy.copy(module)
    own = vars(copied)
    for name in [name for name in own if callable(getattr(type(module), name, None))]:
        del own[name]
    own["_modules"] = {
        name: None if child is None else _copy_on_meta(child)
        for name, child in module._modules.items()
    }
    own["_parameters"] = nested.map_tensors(
        lambda weight: nn.Parameter(torch.empty(weight.shape, device=META), requires_grad=False),
        module._parameters,
    )
    if is_linear(copied):
        copied.forward = partial(meta_linear, copied)
    return copied


def _is_per_sample(trace: BlockTrace, linear: str) -> bool:
    """Whether a linear reads vectors for each sample, and not for each token.

    A sample may have two, if its references have a timestep of their own.
    """
    return trace.linears[linear].vectors <= 2 * trace.attentions[0].query[0]


def _modulations(calls: Sequence[BlockCall], cut: set[nn.Module]) -> list[InferredShard]:
    """Find the large linears that read one vector for each sample, and so are cheap to gather."""
    found: dict[str, dict[str, None]] = {}
    for call in calls:
        width = nested.tensors(call.trace.output)[0].shape[-1]
        for path in call.trace.linears:
            outputs, inputs = (_width(call.module, path, dim) for dim in (0, 1))
            is_large = outputs >= _MODULATION_FACTOR * width and inputs >= width
            is_taken = call.module.get_submodule(path) in cut
            if is_large and _is_per_sample(call.trace, path) and not is_taken:
                found.setdefault(type(call.module).__name__, {})[path] = None
    return [InferredShard(of=name, gathered=list(paths)) for name, paths in found.items()]
