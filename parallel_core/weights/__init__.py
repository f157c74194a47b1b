"""ComfyUI models in a worker and in the host. Only this package imports `comfy`."""
