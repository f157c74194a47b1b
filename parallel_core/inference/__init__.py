"""Infers a policy for a transformer that has no written one, from calls on the meta device.

`infer.py` is the entry. `recorder.py` runs the model, `stacks.py` and `mixing.py` find how its
tokens split, `shards.py` how its weights do, and `replay.py` whether a CUDA graph may replay it.
The result may not run until `proof/` has compared the split with the whole model.
"""
