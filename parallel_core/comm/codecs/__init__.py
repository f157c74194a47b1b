"""The forms in which attention's queries, keys, values and outputs travel between ranks.

Ulysses, ring and patch parallel send through a `Codec`, and the planner asks the same codec for
its sizes. To add one, subclass `Codec`, list it here, and add its name to `plan.COMPRESSIONS`.
Halos, norm statistics and the sums of tensor parallel always travel as they are.
"""

import logging

from ...plan import Plan, check_compression, compression_of, describe
from .codec import IDENTITY, Codec, Incoming, Part
from .quantised import EightBitCodec, FourBitCodec
from .residual import ResidualCodec

__all__ = [
    "IDENTITY",
    "Codec",
    "EightBitCodec",
    "FourBitCodec",
    "Incoming",
    "Part",
    "ResidualCodec",
    "codec_for",
    "warn_of_unused_compression",
]

log = logging.getLogger("distri")


def codec_for(plan: Plan) -> Codec:
    """Make the codec by which this plan's attention travels. Layers take their installation's."""
    codecs = {"8bit": EightBitCodec(), "4bit": FourBitCodec(), "residual": ResidualCodec()}
    return {"none": IDENTITY, **codecs}[compression_of(plan)]


def warn_of_unused_compression(plan: Plan) -> None:
    asked = check_compression(plan.compression, plan.eight_bit)
    if asked != compression_of(plan):
        log.warning(
            "Distri: %s has no effect on this plan (%s). It acts only on patch or sequence "
            "parallel over two or more workers.",
            "eight_bit" if plan.eight_bit else f"compression {asked}",
            describe(plan),
        )
