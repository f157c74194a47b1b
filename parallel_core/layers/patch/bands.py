"""Where an image is cut, at each resolution of a UNet."""

from torch import Tensor

from ...plan import Parts, ratios_of, split


def band_rows(height: int, halvings: int, parts: Parts) -> list[range]:
    """Return each rank's rows. Edges fall between rows at every level of the UNet."""
    unit, degree = 2**halvings, len(ratios_of(parts))
    if height // unit < degree:
        raise ValueError(
            f"A latent height of {height} is too short for patch degree {degree}: this model needs "
            f"{unit} latent rows in each band. The largest degree that fits is "
            f"{max(height // unit, 1)}. Lower the degree, or make the latent at least "
            f"{unit * degree} rows high."
        )
    rows = [range(span.start * unit, span.stop * unit) for span in split(height // unit, parts)]
    return [*rows[:-1], range(rows[-1].start, height)]


class Bands:
    """The bands of one latent, as one rank sees them.

    A layer does not know its level. It finds it from the size of its input, which differs
    at each level because no band is shorter than `2**halvings` rows.
    """

    def __init__(self, height: int, width: int, halvings: int, parts: Parts, rank: int) -> None:
        bands = band_rows(height, halvings, parts)
        self.height = height
        self.heights = [len(band) for band in bands]
        self.rows = bands[rank]
        self.is_last = rank == len(bands) - 1
        self._positions: dict[int, list[int]] = {}
        self._rows_by_height: dict[int, range] = {}
        for _ in range(halvings + 1):
            positions = [len(band) * width for band in bands]
            self._positions[positions[rank]] = positions
            self._rows_by_height[bands[-1].stop] = bands[rank]
            bands = [range(band.start // 2, (band.stop + 1) // 2) for band in bands]
            width = (width + 1) // 2

    def positions(self, own: int) -> list[int]:
        """Return every band's rows times columns, at the level where this rank's has `own`."""
        if own not in self._positions:
            raise ValueError(
                f"A layer got a feature map of {own} positions, which is no level of this band. "
                "Something resizes inside the model; remove it, or use tensor parallel."
            )
        return self._positions[own]

    def heights_at(self, rows: int, width: int) -> list[int]:
        """Return every band's height, at the level where this rank's is `rows` by `width`."""
        return [count // width for count in self.positions(rows * width)]

    def has_level(self, whole: Tensor) -> bool:
        return whole.shape[-2] in self._rows_by_height

    def cut(self, whole: Tensor) -> Tensor:
        """Return this rank's rows of a `[..., H, W]` feature map of any level."""
        rows = self._rows_by_height.get(whole.shape[-2])
        if rows is None:
            raise ValueError(
                f"A residual is {whole.shape[-2]} rows high, but the model's levels are "
                f"{list(self._rows_by_height)}. Make it from an image of the latent's size."
            )
        return whole[..., rows.start : rows.stop, :]
