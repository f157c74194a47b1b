"""ComfyUI's models, in a worker and in the host. No other folder of the core imports `comfy`."""
