"""Tensor parallelism: each rank holds a shard of a layer's weights."""
