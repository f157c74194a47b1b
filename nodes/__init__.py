"""The node classes, and the ComfyUI side of the workers."""
