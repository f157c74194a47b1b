"""ComfyUI's models, in a worker and in the host. No other folder of the core imports `comfy`.

Start at `worker_model.py`, which is where a worker cuts weights and applies LoRAs.
"""
