"""How far a failure has forced Auto back, and the words that tell the user so."""

from dataclasses import dataclass
from enum import IntEnum

from ...parallel_core.plan import Plan, splits_image


class Level(IntEnum):
    """What Auto may still choose. A failure moves it on, and never back within a run."""

    ANY_PLAN = 0
    WHOLE_IMAGE = 1  # Batch and CFG parallel remain, under which each worker runs the whole model.
    ONE_WORKER = 2
    COMFYUI = 3  # No worker is used.

    @staticmethod
    def below(plan: Plan) -> "Level":
        """Return the first level that rules `plan` out."""
        if splits_image(plan):
            return Level.WHOLE_IMAGE
        return Level.ONE_WORKER if plan.world_size > 1 else Level.COMFYUI


_OUTCOMES = {
    Level.WHOLE_IMAGE: "Auto has given up splitting the image.",
    Level.ONE_WORKER: "Auto has fallen back to one worker.",
    Level.COMFYUI: "Auto has fallen back to stock ComfyUI, without the workers.",
}


@dataclass(frozen=True)
class Limit:
    """A level, and the message of the failure that has forced it. That begins with its cause."""

    level: Level
    message: str

    @property
    def cause(self) -> str:
        """The message's first sentence, which fits a node's line. A remedy may follow it."""
        return f"{first_sentence(self.message)}."

    @property
    def reason(self) -> str:
        return f"{_OUTCOMES[self.level]} {self.cause}"

    @property
    def warning(self) -> str:
        return f"{_OUTCOMES[self.level]} {self.message.rstrip('.')}."

    def allows(self, plan: Plan) -> bool:
        return self.level < Level.below(plan)


def first_sentence(message: str) -> str:
    return message.partition("\n")[0].partition(". ")[0].rstrip(".")


def message_of(error: Exception) -> str:
    """A refusal explains itself. Any other exception may say little without its class."""
    is_refusal = isinstance(error, ValueError) or str(error).startswith("Distri ")
    return str(error).strip() if is_refusal else f"{type(error).__name__}: {error}".strip()
