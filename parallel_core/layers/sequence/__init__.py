"""Sequence parallelism: each rank holds some tokens, and attends by Ulysses or ring."""
