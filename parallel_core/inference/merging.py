"""Joins what was inferred from two calls, so that one policy splits both."""

from collections.abc import Sequence
from dataclasses import replace

from ..policies.inferred import InferredPolicy, InferredStack


def merge_policies(known: InferredPolicy, other: InferredPolicy) -> InferredPolicy | None:
    """Return a policy that also splits the calls of `other` as it does, if there is one."""
    if [stack.path for stack in known.stacks] != [stack.path for stack in other.stacks]:
        return None
    if known.shards != other.shards:
        return None
    stacks = [merge_stacks(a, b) for a, b in zip(known.stacks, other.stacks, strict=True)]
    if None in stacks:
        return None
    return replace(
        known,
        kernel_modules=_union(known.kernel_modules, other.kernel_modules),
        stacks=list(filter(None, stacks)),
        attention={
            path: _union(known.attention.get(path, ()), other.attention.get(path, ()))
            for path in known.attention | other.attention
        },
        eager_because=known.eager_because or other.eager_because,
    )


def merge_stacks(known: InferredStack, other: InferredStack) -> InferredStack | None:
    """Return a stack that serves the calls of both, if there is one."""
    follow, key_masks = known.follow | other.follow, known.key_masks | other.key_masks
    whole = {*known.whole, *other.whole}
    # Only what is cut along the tokens conflicts with `whole`. The other `Follow`s suit both.
    cut = {name for name, followed in follow.items() if "along" in followed.how}
    agree = (
        _form(known) == _form(other)
        and follow == other.follow | known.follow
        and key_masks == other.key_masks | known.key_masks
        and not whole & (cut | key_masks.keys())
    )
    if not agree:
        return None
    return replace(
        known.gathering_after(other.gathers_after),
        follow=follow,
        whole=[name for name in _union(known.whole, other.whole) if name not in follow],
        key_masks=key_masks,
        attention=_union(known.attention, other.attention),
        has_image_attention=known.has_image_attention or other.has_image_attention,
    )


def _form(stack: InferredStack) -> object:
    """Return the parts that must be equal in two stacks for them to merge."""
    streams = list(stack.streams.items())
    return stack.path, streams, stack.token_axes, stack.side_attention, stack.text_first


def _union(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*first, *second]))
