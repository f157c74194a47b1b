"""TorchCompileModel compiles the host's model, which computes nothing. The workers take it over."""

import logging
from typing import Any

WRAPPER = "torch.compile"  # the key of that node's wrapper

log = logging.getLogger("distri")


def wants_compiled(model_options: dict[str, Any]) -> bool:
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
    unused += ["mode"] * (asked.get("mode") not in (None, "default"))
    if unused:
        log.warning("Distri: workers compile each block for its size, with no use for %s", unused)
    return True
