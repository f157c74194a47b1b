"""Puts the band layers into a model, in place, and takes them out again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from .attention import Seam
from .overrides import Overrides
from .patch import BandCall, all_keys_and_values, band_group_norm, halo_conv


class BandedLayers:
    """The replaced layers of one model, and the call that they are serving.

    Modules keep their class, names and parameters, so LoRAs and state dicts are unaffected.
    """

    def __init__(
        self,
        overrides: Overrides,
        *,
        convolutions: dict[nn.Conv2d, int],  # with the rows that the model appends itself
        norms: Iterable[nn.GroupNorm],
        self_attention: Iterable[nn.Module],
        seam: Seam,
    ) -> None:
        self._call: BandCall | None = None
        self._seam = seam
        for conv, appended in convolutions.items():
            # Below `forward`, where ComfyUI has already cast the weights.
            overrides.set(conv, "_conv_forward", partial(self._convolve, conv, appended))
        for norm in norms:
            overrides.set(norm, "forward", partial(self._normalise, norm))
        for layer in self_attention:
            overrides.set(layer, "forward", partial(self._attend, layer.forward))

    @contextmanager
    def serving(self, call: BandCall) -> Iterator[None]:
        self._call = call
        try:
            yield
        finally:
            self._call = None

    def _current(self) -> BandCall:
        if self._call is None:
            raise RuntimeError("This layer is split into bands. Call the whole model instead.")
        return self._call

    def _convolve(
        self, conv: nn.Conv2d, appended: int, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        return halo_conv(self._current(), conv, x, weight, bias, appended)

    def _normalise(self, norm: nn.GroupNorm, x: Tensor) -> Tensor:
        return band_group_norm(self._current(), norm, x)

    def _attend(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reached = False

        def extend(key: Tensor, value: Tensor, dim: int) -> tuple[Tensor, Tensor]:
            nonlocal reached
            reached = True
            return all_keys_and_values(self._current(), key, value, dim)

        output = self._seam(extend, forward, *args, **kwargs)
        if not reached:
            raise ValueError(
                "A self-attention layer used a kernel that patch parallel cannot reach, so it saw "
                "only its own band. Use the default attention, without slicing or xformers."
            )
        return output
