"""The warnings of one run or prompt, as the status lists them."""

import re
from dataclasses import dataclass

from ..payloads import NOT_OURS

MAX_LENGTH = 1000
# Other code may log a line for each layer, which must not crowd Distri's own warnings out.
MAX_OURS, MAX_OTHERS = 20, 5


@dataclass
class _Entry:
    sentence: str
    is_of_plan: bool  # If false, it holds whatever the plan.
    given_up: str | None = None  # This names its plan, once the run has left that.


class WarningList:
    """Holds each warning once, and only so many. Any thread may add to it, or read it."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._left_out: set[int] = set()

    def add(self, text: str, is_of_plan: bool = False) -> bool:
        """Return whether the warning is new. One that comes again holds for the present plan."""
        sentence = _as_sentence(text)
        if entry := self._entries.get(sentence):
            entry.is_of_plan, entry.given_up = entry.is_of_plan and is_of_plan, None
            return False
        is_others = text.startswith(NOT_OURS)
        alike = sum(other.startswith(NOT_OURS) == is_others for other in list(self._entries))
        if alike < (MAX_OTHERS if is_others else MAX_OURS):
            self._entries[sentence] = _Entry(sentence, is_of_plan)
            return True
        is_new = hash(sentence) not in self._left_out
        self._left_out.add(hash(sentence))
        return is_new

    def give_up_plan(self, name: str) -> None:
        for entry in list(self._entries.values()):
            if entry.is_of_plan and not entry.given_up:
                entry.given_up = name

    def listed(self, plan: str | None = None) -> list[str]:
        """Those about another plan than the present `plan` come last, and say so."""
        present, earlier = [], []
        for entry in list(self._entries.values()):
            if entry.given_up in (None, plan):
                present.append(entry.sentence)
            else:
                earlier.append(f"Before this run gave up {entry.given_up}: {entry.sentence}")
        more = [f"Further warnings in the log: {len(self._left_out)}."] if self._left_out else []
        return [*present, *earlier, *more]


def _as_sentence(text: str) -> str:
    """A first word that may be a name, such as micro_batches, keeps its small letter."""
    text = text.strip()
    if re.match("[a-z]+ ", text):
        text = text[0].upper() + text[1:]
    if len(text) >= MAX_LENGTH:
        return f"{text[: MAX_LENGTH - 3]}..."
    return text if text.endswith((".", "!", "?")) else f"{text}."
