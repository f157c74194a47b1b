"""Made-up answers of the status route, for what only GPUs report."""

GB = 2**30
DEGREES = dict.fromkeys(("cfg", "tp", "patch", "ulysses", "ring", "batch"), 1)
NOTHING = {
    **dict.fromkeys(("transport", "run", "last_error", "last_prompt", "comparison")),
    **{"workers": [], "joined": [], "runs": [], "warnings": []},
    "cannot_compare": "There is no run to compare yet.",
}
RESULT = {
    **{"plan": "Ulysses 2", "steps": 3, "seconds_per_step": {"plan": 0.6, "stock": 1.02}},
    **{"gain": 1.7, "stock_is": "resident", "difference": 0.004, "notes": []},
    "peak_memory": [
        {"device": "cuda:0", "name": "RTX 4090", "plan": 13 * GB, "stock": 14.5 * GB},
        {"device": "cuda:1", "name": "RTX 4090", "plan": 12.5 * GB, "stock": None},
    ],
}


def run_on(devices="cuda:0 cuda:1", degrees=None, idle=(), **changes):
    """A finished run. Its picture is cut into equal parts, whatever `degrees` says."""
    devices = devices.split()
    whole = {"half": 0, "weights": [0, 1], "pictures": [0, 1]}
    split = [
        {"rank": rank, "device": device, "idle": rank in idle, **whole}
        | {"tokens": [rank / len(devices), (rank + 1) / len(devices)]}
        for rank, device in enumerate(devices)
    ]
    return {
        **{"id": 1, "prompt_id": "a", "outcome": "finished", "running": False, "error": None},
        **{"started": 1767225600, "seconds": 14.2, "seconds_per_step": 0.6},
        **{"step": 20, "total_steps": 20, "model": "flux1-dev.safetensors", "plan": "Ulysses 2"},
        **{"devices": devices, "degrees": DEGREES | (degrees or {"ulysses": len(devices)})},
        **{"split": split, "working_cards": len(devices) - len(idle), "steps": []},
        **{"exact": True, "approximations": [], "skipped_elsewhere": 0, "warnings": []},
        **dict.fromkeys(("verified", "proof", "reason", "warning", "eager_because")),
        **{"predicted_speedup": None, "measured_speedup": None, "unsplit_fraction": 0},
        **{"waiting_is": "estimated", "fast_path": True},
    } | changes


def comparison_of(run_id=1, **changes):
    ended = {"state": "finished", "stage": None, "progress": 1, "message": None}
    return ended | {"run_id": run_id, "result": RESULT | changes, "report": "A report"}


def status_of(run, **changes):
    workers = [
        {"rank": rank, "device": device, "name": "RTX 4090", "pid": 1 + rank, "state": "idle"}
        | {"memory": {"used": 6 * GB, "total": 24 * GB}}
        for rank, device in enumerate(run["devices"])
    ]
    after = {"transport": "NCCL", "workers": workers, "cannot_compare": None}
    prompt = {"distri": "ran", "prompt_id": run["prompt_id"]}
    return NOTHING | after | {"run": run, "runs": [run], "last_prompt": prompt} | changes
