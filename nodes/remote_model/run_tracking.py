"""Begins and ends a run's record in the status, and tells it of the sampler's steps.

A stock sampler's run lasts as long as `_track_sampler`, which sees how it ends. Other code gets a
record from its preparation to its clean-up, or for its calls. If its node then fails,
`prompt_history.py` corrects the outcome.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from comfy.model_management import InterruptProcessingException
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key
from torch import Tensor

from ...parallel_core.runtime.host.run_record import Origin, OriginKind, RunRecord
from ...parallel_core.runtime.host.status import Status
from . import prompt_history
from .comfy_types import Options
from .running_prompt import running_node_id, running_prompt_id

_KEY = "distri_tracking"


@dataclass(frozen=True)
class _Tracked:
    """A patcher holds this as an attachment, which its clones inherit."""

    status: Status
    model: str


def track_runs_of(patcher: ModelPatcher, status: Status, model: str) -> None:
    """Wrappers in the options lie around those of a patcher, which is where other nodes add."""
    if patcher.get_attachment(_KEY) is None:
        options = patcher.model_options
        add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, _track_sampler, options, True)
        add_wrapper_with_key(WrappersMP.PREDICT_NOISE, _KEY, _track_prediction, options, True)
    patcher.set_attachments(_KEY, _Tracked(status, model))


def note_preparation(patcher: ModelPatcher) -> None:
    """Begin a record, unless this belongs to an open one, as a guider's second model does."""
    tracked: _Tracked = patcher.get_attachment(_KEY)
    if not _is_open(tracked.status):
        _open(tracked.status, tracked.model, _origin("preparation"))


def note_cleanup(status: Status) -> None:
    if (run := status.open_run) and run.origin.kind != "sampler":
        status.end("finished")


@contextmanager
def tracking_call(status: Status, model: str) -> Iterator[None]:
    """Outside any run, the calls that one node makes share a record."""
    if _is_open(status):
        yield
        return
    origin = _origin("calls")
    if status.run and status.run.origin == origin:
        status.run.resume()
    else:
        _open(status, model, origin)
    with _ending(status):
        yield


def _track_sampler(
    executor: WrapperExecutor,
    noise: Tensor,
    latent: Tensor,
    sampler: object,
    sigmas: Tensor,
    *args: object,
    **kwargs: object,
) -> object:
    # A guider may have given our options to another model, or sample within a sampler.
    tracked: _Tracked | None = executor.class_obj.model_patcher.get_attachment(_KEY)
    if tracked is None or _is_in_sampler(tracked.status):
        return executor(noise, latent, sampler, sigmas, *args, **kwargs)
    run = _open(tracked.status, tracked.model, _origin("sampler"))
    run.progress.total = len(sigmas) - 1
    with _ending(tracked.status):
        return executor(noise, latent, sampler, sigmas, *args, **kwargs)


def _track_prediction(
    executor: WrapperExecutor,
    x: Tensor,
    sigma: Tensor,
    model_options: Options,
    *args: object,
    **kwargs: object,
) -> object:
    tracked: _Tracked | None = executor.class_obj.model_patcher.get_attachment(_KEY)
    run = tracked.status.open_run if tracked else None
    schedule = model_options.get("transformer_options", {}).get("sample_sigmas")
    if run is None or schedule is None:
        return executor(x, sigma, model_options, *args, **kwargs)
    if not run.progress.schedule:  # Another node's wrapper may have changed the sampler's own.
        run.progress.follow(schedule.tolist())
    with run.progress.predicting(float(sigma.max())):
        return executor(x, sigma, model_options, *args, **kwargs)


def _origin(kind: OriginKind) -> Origin:
    return Origin(kind, running_prompt_id(), running_node_id())


def _is_in_sampler(status: Status) -> bool:
    return status.open_run is not None and status.open_run.origin.kind == "sampler"


def _is_open(status: Status) -> bool:
    """A record that another node has left open, by never cleaning up, does not count."""
    if _is_in_sampler(status):
        return True
    return status.open_run is not None and status.open_run.origin == _origin("preparation")


def _open(status: Status, model: str, origin: Origin) -> RunRecord:
    prompt_history.catch_up(status.history)  # An earlier prompt's failure comes before this run.
    status.end("finished")
    return status.open(model, origin)


@contextmanager
def _ending(status: Status) -> Iterator[None]:
    try:
        yield
    except InterruptProcessingException:
        status.end("cancelled")
        raise
    except BaseException as error:
        status.end("failed", str(error).strip() or type(error).__name__)
        raise
    status.end("finished")
