"""Offload's place in the order of wrappers."""

from ...offload.streaming import mark_as_wrapped
from .technique import Installation, Technique


class Streaming(Technique):
    """Makes sure that streaming is innermost.

    The owner of the weights makes the `Streamer`, as only the owner knows which blocks stream and
    where their weights lie. It must do so before the other techniques are installed, and close the
    `Streamer` after they are removed. With the marks that are set here, any other order raises.
    """

    def finish_install(self, installation: Installation) -> None:
        mark_as_wrapped(installation.overrides.targets("forward"), installation.overrides)
