"""A split proves itself: the workers compare it with the whole model, on a small input.

The host makes the input (`proof_inputs.py`). One worker runs the whole model on it, and then all
run the split (`passes.py`). They run only a few blocks (`fewer_blocks.py`), and compare each
layer's result too (`activations.py`). The host judges the figures (`verdict.py`).
"""
