"""What the tests that need a GPU share. With one card, all ranks are on it."""

import torch

from support.workflows import Workflow, devices

WORKFLOW = Workflow("sdxl-small", shape=(1, 4, 35, 24), sampler=(("steps", 6),))


def on_gpus(count):
    return devices(",".join(str(rank % torch.cuda.device_count()) for rank in range(count)))


def replays(server):
    reports = server.state()["reports"]
    assert [report["eager_because"] for report in reports] == [None] * len(reports)
    return {report["replayed"] for report in reports}
