"""The background workers, and the host that drives them.

`host/` runs in ComfyUI or the `distri` command, `worker/` in each child process, and `network/`
joins other machines. The modules beside them are what both ends share; start at `protocol.py`.
"""
