"""The techniques that a plan can apply to a model, and the order in which they wrap it.

A new technique is one file in this folder and one line in `ORDER`. Batch and CFG parallel are not
here, as they divide the batch above the model: in the host, or in `library/forward.py`.
"""

from .attention_alone import SplitAttentionAlone
from .compile import Compile
from .feature_cache import FeatureCaching
from .guard import GuardWeights
from .micro_batches import MicroBatches
from .patch import PatchOnBands, PatchOnTokens
from .residual import ResidualCompression
from .streaming import Streaming
from .technique import Technique
from .tensor import TensorParallel
from .tokens import SequenceParallel

# From the inside out: each technique's wrappers lie around those of the techniques above it.
ORDER: tuple[type[Technique], ...] = (
    # A block fetches its weights only when it really runs, so a skipped block costs no copy.
    Streaming,
    # The compiler must get the model's own code. All that follows keeps state or communicates.
    Compile,
    # Bands replace what a convolution or a norm computes, so whatever adds to that comes later.
    PatchOnBands,
    # The all-reduce adds up the partial results of a layer, which may be a band's.
    TensorParallel,
    # A plan has at most one of these three. All act on the heads that tensor parallel has left.
    SplitAttentionAlone,
    SequenceParallel,
    PatchOnTokens,
    # Each micro-batch runs all of the above, and a cache still sees the rank's tokens as one.
    MicroBatches,
    # Patch parallel adds to its decision, and it needs to know whether the call is skipped.
    ResidualCompression,
    # A skipped call must also skip the collectives above. It decides first, as decisions go from
    # the outside in, and patch parallel needs to know whether the call is skipped.
    FeatureCaching,
    # The wrappers above read weights, which the guard allows only inside its own wrapper.
    GuardWeights,
)
