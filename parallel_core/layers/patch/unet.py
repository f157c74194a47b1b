"""Puts the band layers into a model, in place, and takes them out again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

from ...overrides import Overrides
from ..attention import Attention, Seam, through
from .ops import BandCall, band_group_norm, halo_conv, norm_with_halo, with_all_keys

Output = TypeVar("Output")


class BandedLayers:
    """The replaced layers of a model and its ControlNets, and the call that they are serving.

    Each rank's split UNet has one. Modules keep their class, names and parameters, so LoRAs and
    state dicts are unaffected.
    """

    def __init__(self, overrides: Overrides) -> None:
        self._overrides = overrides
        self._call: BandCall | None = None
        self._unsplit = False

    def install(
        self,
        *,
        convolutions: dict[nn.Conv2d, int],
        norms: Iterable[nn.GroupNorm],
        pairs: dict[nn.Module, nn.Module],
        self_attention: Iterable[nn.Module],
        seam: Seam,
    ) -> None:
        """Replace these layers of one network.

        `convolutions` gives the rows of zeros that the model itself appends to each one's input.
        `pairs` maps a norm to the convolution whose halo travels with that norm's statistics.
        """

        def replace(layer: nn.Module, name: str, banded: Callable[..., object]) -> None:
            self._overrides.set(layer, name, partial(self._either, getattr(layer, name), banded))

        paired = {*pairs, *pairs.values()}
        for conv, appended in convolutions.items():
            # `forward` calls this method after ComfyUI has cast the weights.
            replace(conv, "_conv_forward", partial(self._convolve, conv, appended, conv in paired))
        for norm in norms:
            replace(norm, "forward", partial(self._normalise, norm, norm in paired))
        for layer in self_attention:
            replace(layer, "forward", partial(through, seam, self._attend, layer.forward))

    @contextmanager
    def serving(self, call: BandCall | None) -> Iterator[None]:
        """Serve one call. With None the layers run as before the split, on whole feature maps."""
        self._call, self._unsplit = call, call is None
        try:
            yield
        finally:
            self._call, self._unsplit = None, False

    def _either(
        self,
        whole: Callable[..., Output],
        banded: Callable[..., Output],
        *args: object,
        **kwargs: object,
    ) -> Output:
        return (whole if self._unsplit else banded)(*args, **kwargs)

    def _current(self) -> BandCall:
        if self._call is None:
            raise RuntimeError("This layer is split into bands. Call the whole model instead.")
        return self._call

    def _convolve(
        self,
        conv: nn.Conv2d,
        appended: int,
        paired: bool,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        call = self._current()
        if paired and not call.everything_lags:
            return F.conv2d(x, weight, bias, padding=(0, 1), groups=conv.groups)
        return halo_conv(call, conv, x, weight, bias, appended)

    def _normalise(self, norm: nn.GroupNorm, paired: bool, x: Tensor) -> Tensor:
        call = self._current()
        if paired and not call.everything_lags:
            return norm_with_halo(call, norm, x)
        return band_group_norm(call.exchange, call.bands.positions, norm, x, call.everything_lags)

    def _attend(self, attention: Attention) -> Tensor:
        call = self._current()
        tokens = call.bands.positions(attention.key.shape[1])
        return with_all_keys(call.exchange, attention, tokens, attention.mask)
