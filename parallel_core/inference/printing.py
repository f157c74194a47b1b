"""Prints an inferred policy as a file for `policies/`, as the start of a written one."""

import json
import re
from collections.abc import Iterator, Mapping

from ..policies.inferred import Followed, InferredPolicy, InferredShard, InferredStack

# A file imports those of these names that it uses.
_IMPORTS = {
    "..layers.attention": ("comfy_import_seam",),
    "..layers.sequence.attention_alone": ("AttentionAlone",),
    "..layers.sequence.follow": ("along", "along_last", "boundaries", "per_frame"),
    "..layers.sequence.stack": ("Stack",),
    "..layers.sequence.tokens": ("IMAGE", "JOINT", "SIDE", "TEXT"),
    "..layers.tensor.sharding": ("Shard",),
    ".policy": ("Policy",),
}


def source_of(found: InferredPolicy) -> str:
    """Return Python source whose `POLICIES` split the model as `found` does."""
    fields = {
        "classes": _tuple([_text(found.class_name)]),
        "shards": _lines("(", [_call("Shard", _shard(rule)) for rule in found.shards], ")"),
        "stacks": _lines("(", [_call("Stack", _stack(stack)) for stack in found.stacks], ")"),
        "unsplit_because": _text(found.obstacle) if found.obstacle else "",
        "tokens": f"lambda _, shape: math.ceil(math.prod(shape[1:]) / {found.values_per_token})",
        "sites": "lambda model: {}",
        "reads_schedule": "lambda model: True",
        "cpu_factories": _names(found.cpu_factories),
        "makes_constants": "lambda model: True" * found.makes_constants,
        "eager_because": _text(found.eager_because) if found.eager_because else "",
    }
    if alone := found.policy().attention_alone:
        layers = _dict({path: _names(names, "") for path, names in alone.layers.items()})
        fields["attention_alone"] = _call("AttentionAlone", {"layers": layers, "seam": "SEAM"})
    seam = _lines("comfy_import_seam(", list(map(_text, found.kernel_modules)), ")")
    body = f"SEAM = {seam}\nPOLICIES = {_lines('(', [_call('Policy', fields)], ')')}\n"
    heading = f"{found.class_name.rpartition('.')[2]}, as inferred from one call."
    return f'"""{heading}"""\n\nimport math\n\n{"".join(_imports(body))}\n{body}'


def _imports(body: str) -> Iterator[str]:
    words = set(re.findall(r"\w+", re.sub(r'"[^"]*"', "", body)))
    for module, names in _IMPORTS.items():
        if used := [name for name in names if name in words]:
            yield f"from {module} import {', '.join(used)}\n"


def _shard(rule: InferredShard) -> dict[str, str]:
    segments = {
        name: str(sizes) if isinstance(sizes, int) else f"lambda module: {sizes}"
        for name, sizes in rule.segments.items()
        if sizes != 1 or not rule.units
    }
    roles = ("columns", "rows", "counts", "norms", "gathered")
    return {
        "of": _text(rule.of),
        "units": _text(rule.units) if rule.units else "",
        **{role: _names(getattr(rule, role), "?") for role in roles},
        "segments": _dict(segments),
        "narrowed": _text(rule.narrowed) if rule.narrowed else "",
    }


def _stack(stack: InferredStack) -> dict[str, str]:
    return {
        "blocks": _dict({stack.path: _dict(stack.streams)}),
        "token_axes": str(tuple(stack.token_axes)) * (stack.token_axes != [1]),
        "follow": _dict({name: _follow(followed) for name, followed in stack.follow.items()}),
        "whole": _names(stack.whole),
        "key_masks": _dict(stack.key_masks),
        "attention": _names(stack.attention, "?") or "()",
        "side_attention": _names(stack.side_attention),
        "seam": "SEAM",
        "has_image_attention": "True" * stack.has_image_attention,
        "text_first": "lambda model: False" * (not stack.text_first),
        "gathers_after": _tuple(list(map(str, stack.gathers_after))),
        "gathers_text": "True" * ("TEXT" in stack.streams.values()),
    }


def _follow(followed: Followed) -> str:
    how, kind, axis = followed
    arguments = {"along": f"({kind}, {axis})", "along_last": f"({axis})", "boundaries": f"({kind})"}
    return how + arguments.get(how, "")


# Each of these returns source, which is empty for a field that keeps its default.


def _text(value: str) -> str:
    return json.dumps(value)


def _names(names: list[str] | tuple[str, ...], suffix: str = "") -> str:
    return _tuple([_text(name and name + suffix) for name in names])


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})" if items else ""


def _dict(items: Mapping[str, str]) -> str:
    pairs = ", ".join(f"{_text(key)}: {value}" for key, value in items.items())
    return f"{{{pairs}}}" if items else ""


def _call(name: str, fields: Mapping[str, str]) -> str:
    return _lines(f"{name}(", [f"{key}={value}" for key, value in fields.items() if value], ")")


def _lines(opening: str, items: list[str], closing: str) -> str:
    body = "".join(f"\n{item},".replace("\n", "\n    ") for item in items)
    return f"{opening}{body}\n{closing}" if items else opening + closing
