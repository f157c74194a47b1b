"""Groups of ranks, their collectives, and the backends and transports that carry them.

Layers see only `Group`, and need not know its backend. The front ends choose one, through
`transport.py` and `backends.py`.

The watchdog takes a rank whose stack passes through a folder named `comm` for one that waits for
others (see `runtime/heartbeat.py`). So code that waits for other ranks belongs in this folder.
"""
