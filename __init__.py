"""ComfyUI-Distri: one image, made faster on several GPUs."""

import sys

WEB_DIRECTORY = "web"
NODE_CLASS_MAPPINGS: dict[str, type] = {}
NODE_DISPLAY_NAME_MAPPINGS: dict[str, str] = {}

# Outside ComfyUI there is nothing to register, and tools can still import this file.
if "folder_paths" in sys.modules:
    from .nodes import cards, routes
    from .nodes.comparison.comparer import Comparer
    from .nodes.comparison.queue_turn import join_queue
    from .nodes.loader import DistriLoadModel
    from .nodes.remote_model import logged_warnings, lora_warnings
    from .nodes.remote_model.host import start_host
    from .nodes.remote_model.running_prompt import server
    from .nodes.sampler import DistriPatchParallelSampler
    from .nodes.set_nodes import SET_NODES
    from .nodes.vae_decode import DistriVAEDecode

    for _node, _title in (
        (DistriLoadModel, "Distri Load Model"),
        *SET_NODES.items(),
        (DistriPatchParallelSampler, "Patch-Parallel Sampler"),
        (DistriVAEDecode, "Parallel VAE Decode"),
    ):
        NODE_CLASS_MAPPINGS[_node.__name__] = _node
        NODE_DISPLAY_NAME_MAPPINGS[_node.__name__] = _title
    _host = start_host()
    logged_warnings.show_in(_host.session.status)
    lora_warnings.keep_with_models()
    cards.find_hidden_cards()
    cards.count_workers_memory(_host.session)
    cards.spare_other_cards()
    if _server := server():
        _comparer = Comparer(_host, _server)
        join_queue(_comparer, _host.recorder, _server)
        routes.register(_server.routes, _host, _comparer)
