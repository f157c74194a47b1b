"""TorchCompileModel compiles the host's model, which computes nothing. The workers take it over."""

import logging

from .comfy_types import Options

WRAPPER = "torch.compile"  # TorchCompileModel adds its wrapper under this key.

log = logging.getLogger("distri")


def wants_compiled(model_options: Options) -> bool:
    """Whether the workers should compile. It raises for a backend that they cannot use."""
    asked = model_options.get("torch_compile_kwargs")
    if not asked:
        return False
    if asked.get("backend") == "cudagraphs":
        log.info("Distri: the workers replay CUDA graphs by themselves, so cudagraphs adds nothing")
        return False
    if asked.get("backend") != "inductor":
        raise ValueError(
            f"Distri's workers cannot compile with {asked.get('backend')}. Choose inductor."
        )
    unused = [name for name in ("fullgraph", "dynamic") if asked.get(name)]
    if asked.get("mode") not in (None, "default"):
        unused.append("mode")
    if unused:
        log.warning(
            "Distri: the workers compile each block for its size, with no use for the compile "
            "node's %s. Go back to the default",
            " and ".join(unused),
        )
    return True
