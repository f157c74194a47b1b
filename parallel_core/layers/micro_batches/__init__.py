"""Micro-batches: a rank cuts its tokens again, and one part computes while another's data travel.

Exact. vLLM's dual-batch overlap does the like for language models. `queue.py` is the entry.
"""
