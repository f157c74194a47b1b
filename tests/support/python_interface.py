"""Prints, as JSON, the part of a checkout's public interface that needs no server.

    python tests/support/python_interface.py CHECKOUT

It runs in a process of its own, as it imports that checkout's library and starts its scripts.
"""

import argparse
import ast
import inspect
import json
import re
import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock


def parameters_of(function):
    """Return each parameter's kind and default, by name and in order."""
    described = {}
    for name, parameter in inspect.signature(function).parameters.items():
        described[name] = {"kind": parameter.kind.name.lower()}
        if inspect.isfunction(parameter.default):
            described[name]["default"] = "a function"
        elif parameter.default is not parameter.empty:
            described[name]["default"] = repr(parameter.default)
    return described


def members_of(instance):
    """Return the public attributes and methods of `instance`, less those of every torch module."""
    import torch

    inherited = dir(torch.nn.Module()) if isinstance(instance, torch.nn.Module) else []
    public = {name for name in dir(instance) if not name.startswith("_")} - set(inherited)
    if inherited:
        public.add("forward")
    members = {name: getattr(instance, name) for name in sorted(public)}
    return {
        name: {"parameters": parameters_of(member)} if inspect.ismethod(member) else {}
        for name, member in members.items()
    }


def library():
    """Describe each name that `parallel_core` exports, and the model that `parallelize` returns."""
    import torch

    import parallel_core

    arguments = {
        "ColumnParallelLinear": {"in_features": 4, "out_features": 4},
        "RowParallelLinear": {"in_features": 4, "out_features": 4},
        "InputParallelConv2d": {"conv": torch.nn.Conv2d(4, 4, 1)},
        "Shard": {"of": "Block"},
    }
    described = {}
    for name in parallel_core.__all__:
        exported = getattr(parallel_core, name)
        described[name] = {"parameters": parameters_of(exported)}
        if inspect.isclass(exported):
            described[name]["members"] = members_of(exported(**arguments.get(name, {})))

    from parallel_core import Plan, parallelize

    model = _smallest_transformer()
    stock_type, stock_members = type(model), members_of(model)
    stock_parameters = parameters_of(model.forward)
    returned = parallelize(model, Plan(cache="first_block"))
    described["parallelize"]["returns"] = {
        "is the given model": returned is model and type(returned) is stock_type,
        "keeps the signature of forward": parameters_of(returned.forward) == stock_parameters,
        "keeps its members": stock_members.keys() <= members_of(returned).keys(),
        "members": {n: m for n, m in members_of(returned).items() if n not in stock_members},
    }
    return described


def _smallest_transformer():
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )


class _FoundParser(BaseException):
    """Carries a program's parser out of the program, before the program does any work."""


def parser_of(start):
    """Run `start` until it parses its arguments. Return the parser, or None if it never does."""
    stock = argparse.ArgumentParser.parse_known_args

    def stop(parser, *args, **kwargs):
        if "--base-directory" in parser._option_string_actions:  # This parser is ComfyUI's.
            return stock(parser, *args, **kwargs)
        raise _FoundParser(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
        try:
            start()
        except _FoundParser as found:
            return found.args[0]
    return None


def flags_of(parser, checkout):
    """Describe the positional arguments in order, the flags by each spelling, and subcommands."""
    described = {"parameters": {}, "flags": {}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            commands = action.choices.items()
            described["commands"] = {name: flags_of(own, checkout) for name, own in commands}
        elif not isinstance(action, argparse._HelpAction):
            default = action.default
            if isinstance(default, Path):
                inside = default.is_relative_to(checkout)
                default = (default.relative_to(checkout) if inside else default).as_posix()
            entry = {"values": action.nargs, "required": action.required, "default": repr(default)}
            if action.choices:
                entry["choices"] = list(action.choices)
            if action.option_strings:
                described["flags"] |= dict.fromkeys(action.option_strings, entry)
            else:
                described["parameters"][action.dest] = entry
    return described


def commands(checkout):
    """Describe `distri`, and each script and benchmark that takes arguments."""
    starts = {"distri": partial(runpy.run_module, "parallel_core", run_name="__main__")}
    for file in sorted([*checkout.glob("scripts/*.py"), *checkout.glob("benchmarks/*.py")]):
        text = file.read_text(encoding="utf-8")
        if "__main__" in text and "ArgumentParser" in text:
            name = file.relative_to(checkout).as_posix()
            starts[name] = partial(runpy.run_path, str(file), run_name="__main__")
    parsers = {name: parser_of(start) for name, start in starts.items()}
    return {name: flags_of(parser, checkout) for name, parser in parsers.items() if parser}


def variables(checkout):
    """Find the environment variables that the source spells out as whole strings."""
    found = set()
    for folder in ("nodes", "parallel_core", "scripts"):
        for file in (checkout / folder).rglob("*.py"):
            tree = ast.parse(file.read_text(encoding="utf-8"))
            found |= {str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    return {name: {} for name in sorted(found) if re.fullmatch(r"(DISTRI|COMFYUI)_[A-Z_]+", name)}


def main():
    checkout = Path(sys.argv.pop()).resolve()
    sys.path[:1] = [str(checkout / "scripts"), str(checkout / "benchmarks"), str(checkout)]
    import random_models

    # ComfyUI reads its flags once. Some benchmarks import it before they parse their own.
    random_models.import_comfy()
    described = {
        "library": library(),
        "commands": commands(checkout),
        "variables": variables(checkout),
    }
    print(json.dumps(described))


if __name__ == "__main__":
    main()
