"""The MODEL that the nodes return. This code runs in ComfyUI, and the denoiser in the workers."""
