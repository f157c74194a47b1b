"""The classes that ComfyUI registers as nodes. All code in this package runs in the host."""
