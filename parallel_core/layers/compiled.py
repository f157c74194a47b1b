"""Runs a model's blocks through `torch.compile`, one at a time.

Blocks of one kind share their code, so a model costs about as much to compile as one of them. What
the split does inside a block stays out of the compiler: it keeps state and waits for other ranks.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ..overrides import Overrides

_SETTINGS = {
    "suppress_errors": True,  # a block that has begun its collectives cannot start again
    "cache_size_limit": 64,  # variants of one function: sizes, prompts, and a UNet's widths
    "accumulated_cache_size_limit": 1024,
}
# ComfyUI tells patches where they are. Each value would have its block compiled anew.
_WHEREABOUTS = ("block", "block_index", "block_type", "total_blocks", "transformer_index")
_KERNELS = ("optimized_attention", "optimized_attention_masked")

log = logging.getLogger("distri")


class _Compiler:
    """Inductor, for as long as it works. There is one, as torch keeps compiled code by backend."""

    def __init__(self) -> None:
        self.graphs = 0
        self.failure: str | None = None

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        import torch._inductor

        if self.failure:
            return graph.forward
        try:
            # A pool of compiling processes for each rank would outnumber the cores.
            compiled = torch._inductor.compile(graph, inputs, {"compile_threads": 1})
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}".partition("\n")[0]
            log.warning(
                "torch.compile failed, so blocks run uncompiled (%s). It needs Triton for a GPU "
                "(triton-windows on Windows), and a C++ compiler for a CPU.",
                self.failure,
            )
            return graph.forward
        self.graphs += 1
        return compiled


COMPILER = _Compiler()


@torch.compiler.disable
def uncompiled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class CompiledBlocks:
    def __init__(
        self, modules: Sequence[nn.Module], overrides: Overrides, has_policy: bool
    ) -> None:
        """Make it before anything of the split wraps `modules`, so that all that stays outside.

        A family with no policy may read its whereabouts itself.
        """
        self.is_paused = False
        self._dropped = _WHEREABOUTS if has_policy else ()
        # One that is wrapped already streams, and the compiler must not see its weights move.
        modules = [module for module in modules if "forward" not in vars(module)]
        self._modules, self._overrides = modules, overrides
        for module in modules:
            compiled = torch.compile(module.forward, backend=COMPILER, dynamic=False)
            overrides.set(module, "forward", partial(self._run, compiled, module.forward))
        # ComfyUI's kernels choose their way by the free memory, which is another at each call.
        for name, home in list(sys.modules.items()) if modules else ():
            for kernel in vars(home).keys() & _KERNELS if name.startswith("comfy.ldm.") else ():
                overrides.set(home, kernel, torch.compiler.disable(getattr(home, kernel)))

    def shield_replacements(self) -> None:
        """Once the split has replaced its layers inside those modules."""
        inner = (part for whole in self._modules for part in whole.modules() if part is not whole)
        for layer in dict.fromkeys(inner):
            for name in vars(layer).keys() & {"forward", "_conv_forward"}:
                self._overrides.set(layer, name, partial(uncompiled, getattr(layer, name)))

    def _run(self, compiled: Any, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_paused or COMPILER.failure:
            return plain(*args, **kwargs)
        if options := kwargs.get("transformer_options"):
            kwargs["transformer_options"] = {
                k: options[k] for k in options if k not in self._dropped
            }
        with torch._dynamo.config.patch(_SETTINGS):
            return compiled(*args, **kwargs)
