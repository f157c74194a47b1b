"""Describes a server's hardware in its file of measurements, so that no plan depends on a time."""

import json
from contextlib import contextmanager

from support.workflows import sequence, workflow_of

SLOW = {"matmul": 1e8, "convolution": 1e8, "attention": 1e8, "memory": 1e9, "upload": 1e6}


def measured_file(server):
    return server.base / "user" / "distri" / "measured.json"


@contextmanager
def describing(server):
    """Within this, `describe(*speeds)` describes so many CPU workers. `rates` replace `SLOW`'s."""
    measured, earlier = measured_file(server), []

    def describe(*speeds, link=1e10, **rates):
        def find():
            kept = json.loads(measured.read_text()) if measured.exists() else {}
            usual = [key for key in kept if "gloo" not in key]  # One test chooses that transport.
            return kept, [key for key in usual if len(kept[key]["speeds"]) == len(speeds)]

        if not find()[1]:
            server.sample(workflow_of("wan-small"), sequence(len(speeds)))
        kept, (key,) = find()
        earlier.append(measured.read_text())
        fixed = {"kernel": 1e-9, "launch": 1e-9}
        cards = [{k: v * s for k, v in (SLOW | rates).items()} | fixed for s in speeds]
        kept[key] = {"speeds": cards, "link": {"rate": link, "latency": 1e-6}, "alone": None}
        measured.write_text(json.dumps(kept))

    yield describe
    if earlier:
        measured.write_text(earlier[0])
