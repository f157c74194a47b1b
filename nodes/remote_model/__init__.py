"""The MODEL that the nodes return. This code runs in ComfyUI, and the denoiser in the workers.

Each piece of state has one owner, according to how long it lasts:

    the process   HostServices     host.py       the session, profiler, verdicts and machines
    a model       RemoteDenoiser   denoiser.py   the replaced forward, planner, prover and policy
    a clone       RemotePatcher    patcher.py    LoRA patches, and the Set nodes' `Settings`
    a run         Run              run.py        the job, its phase, and the memory reserved for it

ComfyUI's sampler enters through `sampling_wrappers.py`, and `run.py` shows the path of a call.
"""
