"""Says why the last run cannot be compared with one card."""

from pathlib import Path

from ...parallel_core.runtime.host.run_record import RunRecord
from ...parallel_core.runtime.host.status_keys import STOCK_COMFYUI
from ..remote_model.host import HostServices
from ..remote_model.prompt_history import catch_up
from ..remote_model.recording import keeps_no_outputs

# ComfyUI answers an unchanged prompt from its cache, and that makes no run.
RUN_AGAIN = "Run the workflow again with a new seed, and then compare."


class CannotCompare(Exception):
    """Its message is for the user, and needs no traceback."""


def last_run(host: HostServices) -> RunRecord | None:
    """A mistake before a sampler is a run too, once ComfyUI's history has been read."""
    catch_up(host.session.status.history)
    return host.session.status.history.last


def obstacle(host: HostServices, is_unloading: bool = False) -> str | None:
    """`is_unloading` tells that ComfyUI is about to unload its models. Any thread may ask."""
    run, recording = last_run(host), host.recorder.last
    if keeps_no_outputs():
        return "ComfyUI keeps no model after a run. To compare, start it without --cache-none."
    if run is None:
        return "There is no run to compare yet. Run a workflow with a Distri node first."
    if run.outcome == "failed":
        return "The last run failed, so there is nothing to time. Mend it, and run it again."
    if run.plan.name == STOCK_COMFYUI:
        return "Auto left the last run to stock ComfyUI, so it already ran on one card."
    if not run.snapshot()["steps"]:
        return f"The last run ended before it had made a step. {RUN_AGAIN}"
    if host.recorder.last_run is not run:
        return (
            "The last run cannot be repeated, as its sampler has a loop of its own or another "
            "main model. To compare, run this model with KSampler."
        )
    if recording is None or is_unloading:
        return f"The last run's model has been unloaded. {RUN_AGAIN}"
    source = recording.guider.model_patcher.remote.source
    if source.has_changed:
        return f"{Path(source.path).name} has changed on disk since the last run. {RUN_AGAIN}"
    return None
