"""Replays only a model's stack of blocks, for a forward that no CUDA graph can hold whole.

Some forwards read values from the GPU, or upload tables, before their first block. Those few
operators then run eagerly. The first block's call stands for the whole stack, which is one pass
with that block's arguments as its inputs, and the later blocks hand its result on.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress

from torch import Tensor, nn

from .. import nested
from ..layers.sequence.stack import Block, BlockForward, with_tuples
from ..nested import Inputs
from ..overrides import Overrides
from ..policies.policy import Policy
from .techniques.technique import Forward

# A graph keeps a copy of its inputs. With more than this, some thousands of a large model's
# tokens, the GPU works for far longer than the CPU takes to launch it, so a graph gains nothing.
MAX_INPUT_BYTES = 256 * 2**20

# A `RunPass` runs or replays a forward on these inputs, under the plan's techniques.
RunPass = Callable[[Forward, Inputs], object]


def blocks_to_replay(model: nn.Module, policy: Policy | None) -> list[Block]:
    """Return the blocks that replay by themselves, or none if the whole forward replays."""
    if policy and policy.replays_stack_only:
        (stack,) = policy.stacks
        with suppress(LookupError):  # A plan that needs the blocks has been refused already.
            return stack.blocks_of(model)
    return []


def obstacle_to_graph(arguments: Inputs) -> str | None:
    if sum(tensor.nbytes for tensor in nested.tensors(arguments)) > MAX_INPUT_BYTES:
        return "the call is so large that a graph would gain nothing"
    return None


class _Probed(Exception):
    """Leaves the model's forward after a cache's probe. Its one argument is the probe's result."""


class StackReplay:
    """Turns the blocks of one forward into a single pass. A rank makes one for each call."""

    def __init__(self, blocks: Sequence[Block], run_pass: RunPass, is_probe: bool) -> None:
        self._blocks, self._run_pass, self._is_probe = blocks, run_pass, is_probe
        self._is_in_pass = False
        # Each later block must get these: the stack's result, and the first block's other inputs.
        self._expected: Inputs = {}

    def run(self, forward: Forward, inputs: Inputs) -> object:
        with Overrides() as overrides:
            for block in self._blocks:
                block.wrap(overrides, self._run_block)
            try:
                return forward(inputs)
            except _Probed as probed:
                return probed.args[0]
            finally:
                self._expected = {}

    def _run_block(self, block: Block, run: BlockForward, arguments: Inputs) -> object:
        if self._is_in_pass:
            return run(arguments)
        if block.first:
            output = self._run_stack(arguments)
            if self._is_probe:
                raise _Probed(output)
            self._expected = arguments | dict(
                zip(block.streams, nested.leaves(output), strict=True)
            )
            return output
        for name, value in arguments.items():
            if value is not self._expected.get(name):
                raise RuntimeError(
                    f"This model changes {name} between its blocks, so they cannot be replayed as "
                    "one CUDA graph. Update this pack, or set DISTRI_EAGER=1."
                )
        return block.unchanged(arguments)

    def _run_stack(self, arguments: Inputs) -> object:
        # A graph must see every tensor among its inputs, so objects go in as their attributes.
        objects = {name: value for name, value in arguments.items() if _is_object(value)}

        def all_blocks(plain: Inputs) -> object:
            own = plain | {
                name: _with_attributes(value, plain[name]) for name, value in objects.items()
            }
            with Overrides() as overrides:
                overrides.set(self, "_is_in_pass", True)
                for block in self._blocks:
                    output = block.module(**with_tuples(own))
                    own |= zip(block.streams, nested.leaves(output), strict=True)
            return output

        attributes = {name: _attributes(value) for name, value in objects.items()}
        return self._run_pass(all_blocks, arguments | attributes)


def _is_object(value: object) -> bool:
    return not isinstance(value, Tensor | dict | list | tuple | str | int | float | None)


def _attributes(value: object) -> Inputs:
    names = getattr(type(value), "__slots__", None) or vars(value)
    return {name: getattr(value, name) for name in names}


def _with_attributes(value: object, attributes: Inputs) -> object:
    changed = copy.copy(value)
    for name, attribute in attributes.items():
        setattr(changed, name, attribute)
    return changed
