"""`verdicts.json`, which keeps the results of proofs across restarts.

The file is one JSON object. A key is a digest of all that could change the result, beginning with
the code of ComfyUI and of this pack. Its value has the fields of a `Verdict`, and a `subject` for
a person who reads the file.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import torch

from ...comfyui.setup import HostDescription
from ...proof.verdict import Outcome, Verdict
from ..network.identity import source_digest
from .json_file import JsonFile, digest


class VerdictFile:
    """Reads and writes the file. It lives in the host, as long as the process.

    It reads the code at once, so that an update under a running ComfyUI cannot get the verdicts of
    workers that still run the old code.

    Attributes:
        code: Digests of that code, with the versions and flags that choose its kernels.
    """

    def __init__(self, path: Path, host: HostDescription, nodes: Path) -> None:
        """`nodes` is the folder of the pack's code outside this core, which builds the calls."""
        self._file = JsonFile(path, "the verdicts of proofs", "the splits are proved again")
        folders = (Path(host["root"], "comfy"), Path(__file__).parents[2], nodes)
        flags = sorted(host["flags"].items())  # These choose the kernels.
        self.code = (*map(source_digest, folders), torch.__version__, flags, host["fast"])

    def get(self, facts: Sequence[object], warn: bool = True) -> Verdict | None:
        """Return None if there has been no proof with these `facts`, or its entry is damaged."""
        entries, key = self._file.entries(warn), self._key(facts)
        if key not in entries:
            return None
        verdict = _parsed(entries[key])
        if verdict is None and warn:
            self._file.warn_of_damage()
        return verdict

    def put(
        self, facts: Sequence[object], subject: str, verdict: Verdict, is_lasting: bool
    ) -> None:
        entry = {"subject": subject, "outcome": verdict.outcome, "text": verdict.text}
        self._file.put(self._key(facts), entry, is_lasting)

    def _key(self, facts: Sequence[object]) -> str:
        return digest(self.code, *facts)


def _parsed(entry: Any) -> Verdict | None:
    is_whole = isinstance(entry, dict) and isinstance(entry.get("text"), str)
    if is_whole and entry.get("outcome") in get_args(Outcome):
        return Verdict(entry["outcome"], entry["text"])
    return None
