"""Parallel layers. They work on any torch module, and all that they know of a family is its policy.

They do know the interfaces that ComfyUI and diffusers give to all of their models: the attention
kernels (`attention.py`), `transformer_options`, and the model patches in it.
"""
