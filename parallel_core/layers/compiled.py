"""Runs a model's blocks through `torch.compile`, one at a time.

Blocks of one kind share their code, so a model costs about as much to compile as one of them. What
the split does inside a block stays out of the compiler: it keeps state and waits for other ranks.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..overrides import Overrides

Output = TypeVar("Output")

_SETTINGS = {
    "suppress_errors": True,  # A block that has begun its collectives cannot start again.
    "cache_size_limit": 64,  # One function has variants for sizes, prompts and a UNet's widths.
    "accumulated_cache_size_limit": 1024,
}
# With these options ComfyUI tells model patches which block is running. Each new value would have
# the block compiled anew.
_POSITION_OPTIONS = ("block", "block_index", "block_type", "total_blocks", "transformer_index")
_KERNELS = ("optimized_attention", "optimized_attention_masked")

log = logging.getLogger("distri")


class _Compiler:
    """A backend for `torch.compile` that uses Inductor until that fails, and eager mode after.

    There is one in each process, for its whole life, because torch keeps compiled code by backend.
    """

    def __init__(self) -> None:
        self.graphs = 0
        self.failure: str | None = None

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
        import torch._inductor

        if self.failure:
            return graph.forward
        try:
            # A pool of compiling processes for each rank would outnumber the cores.
            compiled = torch._inductor.compile(graph, [*inputs], {"compile_threads": 1})
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}".partition("\n")[0]
            self.warn_of_failure()
            return graph.forward
        self.graphs += 1
        return compiled

    def warn_of_failure(self) -> None:
        if self.failure:
            log.warning(
                "torch.compile failed, so blocks run uncompiled (%s). It needs Triton for a GPU "
                "(triton-windows on Windows), and a C++ compiler for a CPU.",
                self.failure,
            )


COMPILER = _Compiler()


@torch.compiler.disable
def uncompiled(function: Callable[..., Output], /, *args: object, **kwargs: object) -> Output:
    """Call `function` eagerly, also from within a compiled block."""
    return function(*args, **kwargs)


class CompiledBlocks:
    """Replaces the forward of some blocks by a compiled one, for the life of a rank's split model.

    The order of the wrappers matters, and has three steps:

    1. Offload wraps the blocks that it streams. Those are left uncompiled, since the compiler must
       not see their weights move.
    2. This class compiles the other blocks. Whatever wraps a block later stays outside.
    3. The split replaces layers inside the blocks, and then calls `shield_replacements`.

    Attributes:
        is_paused: While this is true, the blocks run uncompiled.
    """

    def __init__(
        self, modules: Sequence[nn.Module], overrides: Overrides, has_policy: bool
    ) -> None:
        self.is_paused = False
        # A family that has no policy may itself read which block is running.
        self._dropped_options = _POSITION_OPTIONS if has_policy else ()
        self._modules = [module for module in modules if not _is_wrapped(module)]
        self._overrides = overrides
        for module in self._modules:
            compiled = torch.compile(module.forward, backend=COMPILER, dynamic=False)
            overrides.set(module, "forward", partial(self._run, compiled, module.forward))
        if self._modules:
            _shield_comfy_kernels(overrides)

    def shield_replacements(self) -> None:
        """Keep the layers that the split has replaced inside the blocks out of the compiler."""
        inner = (part for whole in self._modules for part in whole.modules() if part is not whole)
        for layer in dict.fromkeys(inner):
            for name in vars(layer).keys() & {"forward", "_conv_forward"}:
                self._overrides.set(layer, name, partial(uncompiled, getattr(layer, name)))

    def _run(
        self,
        compiled: Callable[..., Output],
        eager: Callable[..., Output],
        /,
        *args: object,
        **kwargs: object,
    ) -> Output:
        if self.is_paused or COMPILER.failure:
            return eager(*args, **kwargs)
        if isinstance(options := kwargs.get("transformer_options"), dict) and options:
            kwargs["transformer_options"] = {
                name: options[name] for name in options if name not in self._dropped_options
            }
        with torch._dynamo.config.patch(_SETTINGS):
            return compiled(*args, **kwargs)


def _is_wrapped(module: nn.Module) -> bool:
    """A wrapper sets `forward` on the instance, where a plain module has only its class's."""
    return "forward" in vars(module)


def _shield_comfy_kernels(overrides: Overrides) -> None:
    """Keep ComfyUI's attention out of the compiler: it branches on the free memory at each call."""
    for name, python_module in list(sys.modules.items()):
        if name.startswith("comfy.ldm."):
            for kernel in vars(python_module).keys() & _KERNELS:
                shielded = torch.compiler.disable(getattr(python_module, kernel))
                overrides.set(python_module, kernel, shielded)
