"""Infers a policy for a transformer that has no written one, from calls on the meta device.

`recording.py` runs the model, `stacks.py` and `mixing.py` find how its tokens split, `shards.py`
how its weights do, and `replay.py` whether a CUDA graph may replay it. The result is only a claim,
until `proof/` has compared the split with the whole model.
"""
