"""Runs only the first and the last of the blocks that are alike. The rest pass their inputs on.

Blocks that are alike run the same code, so more of them would show no other fault. They would only
pile up rounding, and under tensor parallel their whole weights would have to come from the file.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import nested
from ..layers.micro_batches.deferred import Deferred
from ..overrides import Overrides
from ..policies.policy import is_block

# A shortcut has the structure of a block's result. In each tensor's place it has a text that names
# the argument to pass on, as in "x 0" for the first tensor of the argument `x`.
Shortcuts = dict[str, object]  # The key is the path of a block that is left out.


def learn_shortcuts(model: nn.Module, overrides: Overrides) -> Shortcuts:
    """Have the next pass leave blocks out. The result is filled in as that pass goes.

    Of blocks that are alike, the first shows which arguments have the shapes of its results. This
    needs no policy, so it serves any model, and it cannot share a policy's mistake.
    """
    shortcuts: Shortcuts = {}
    by_structure: dict[Hashable, object] = {}
    structures = _structures(model)
    last = {structure: path for path, structure in structures.items()}
    have_run: set[str] = set()

    def run(path: str, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
        arguments, structure = (
            _tensor_arguments(model.get_submodule(path), args, kwargs),
            structures[path],
        )
        shortcut = by_structure.get(structure)
        if (
            shortcut
            and path not in have_run
            and path != last[structure]
            and _fits(shortcut, arguments)
        ):
            shortcuts[path] = shortcut
            return _passed_on(shortcut, arguments)
        have_run.add(path)
        shapes = {name: tensor.shape for name, tensor in arguments.items()}
        output = forward(*args, **kwargs)
        by_structure.setdefault(structure, _shortcut_for(output, shapes))
        return output

    for path, block in _blocks(model):
        overrides.set(block, "forward", partial(run, path, block.forward))
    return shortcuts


def take_shortcuts(model: nn.Module, shortcuts: Shortcuts, overrides: Overrides) -> None:
    """Leave out the same blocks again."""

    def run(block: nn.Module, shortcut: object, *args: object, **kwargs: object) -> object:
        return _passed_on(shortcut, _tensor_arguments(block, args, kwargs))

    for path, shortcut in shortcuts.items():
        block = model.get_submodule(path)
        overrides.set(block, "forward", partial(run, block, shortcut))


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost modules that are named as blocks are, or that stand in a list."""
    for name, child in module.named_children():
        has_layers = any(True for _ in child.children())
        is_container = isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        is_member = is_block(child) or isinstance(module, nn.ModuleList)
        if is_member and has_layers and not is_container:
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")


def _structures(model: nn.Module) -> dict[str, Hashable]:
    """Describe each block by its path, so that blocks which are alike have equal descriptions.

    A number that blocks share may be a window's size. One that no other has is the block's index.
    """
    blocks = dict(_blocks(model))
    numbers = {
        path: {
            (_unnumbered(path), name, setting)
            for name, layer in block.named_modules()
            for setting in vars(layer).items()
            if type(setting[1]) in (int, float)
        }
        for path, block in blocks.items()
    }
    counts = Counter(number for own in numbers.values() for number in own)
    return {
        path: (_structure_of(path, block), frozenset(n for n in numbers[path] if counts[n] > 1))
        for path, block in blocks.items()
    }


def _structure_of(path: str, block: nn.Module) -> Hashable:
    """Blocks are alike if they share their list, their layers, their switches and their code."""
    layers = []
    for layer in block.modules():
        switches = [item for item in vars(layer).items() if isinstance(item[1], bool | str | None)]
        layers.append((type(layer), replaced_forward(layer), _unnumbered(repr(switches))))
    return (_unnumbered(path), repr(block), *layers)


def _unnumbered(text: str) -> str:
    """Take the indices out of any path, since each block has its own."""
    return re.sub(r"\.\d+", "", text)


def replaced_forward(layer: nn.Module) -> str | None:
    """Name the function that has been put in the place of this one layer's forward, if any."""
    forward: Any = vars(layer).get("forward")
    while isinstance(forward, partial):
        # Offload wraps some blocks and not others, and passes the forward as its last argument.
        is_offload = ".offload." in str(getattr(forward.func, "__module__", ""))
        forward = forward.args[-1] if is_offload else forward.func
    if forward is None or getattr(forward, "__func__", None) is type(layer).forward:
        return None
    named = forward if hasattr(forward, "__qualname__") else type(forward)
    return f"{named.__module__}.{named.__qualname__}"


def _tensor_arguments(
    block: nn.Module, args: tuple[object, ...], kwargs: nested.Inputs
) -> dict[str, Tensor]:
    signature = nested.signature_of(block)
    return {
        f"{name} {index}": tensor
        for name, value in nested.name_arguments(signature, args, kwargs).items()
        if name != "transformer_options"
        for index, tensor in enumerate(nested.tensors(value))
    }


def _shortcut_for(output: object, shapes: dict[str, torch.Size]) -> object:
    """Match each result with an argument of its shape. Return None if one has no match."""
    names: list[str] = []
    for leaf in nested.leaves(output):
        if leaf is not None:
            alike = [name for name, shape in shapes.items() if shape == getattr(leaf, "shape", 0)]
            if not alike:
                return None
            names.append(next((name for name in alike if name not in names), alike[0]))
    remaining = iter(names)
    return nested.map_tensors(lambda _: next(remaining), output) if names else None


def _fits(shortcut: object, arguments: dict[str, Tensor]) -> bool:
    return all(name is None or name in arguments for name in nested.leaves(shortcut))


def _passed_on(shortcut: object, arguments: dict[str, Tensor]) -> object:
    # These are copies, since the model may keep an argument and then write into the result.
    # A queued block's result stays as it is, so that the proof's micro-batches cross blocks too.
    def copy(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, Deferred) else tensor.clone()

    return nested.map_leaves(lambda name: name and copy(arguments[name]), shortcut)
