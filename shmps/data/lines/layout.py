"""What a schema remembers about files of lines. A run stores this, so its meaning never changes in a version."""

from typing import Literal

from msgspec import Struct

Format = Literal["libsvm", "libffm", "vw"]


class Scales(Struct, frozen=True, omit_defaults=True):
    """A listed feature's value becomes (value - centre) * factor. Any other but 1 and -1 is multiplied by `common`."""

    common: float = 1.0
    ids: tuple[str, ...] = ()  # in hexadecimal, which every JSON reader keeps exactly
    centres: tuple[float, ...] = ()
    factors: tuple[float, ...] = ()


class Layout(Struct, frozen=True):
    format: Format
    width: int  # features in an average row of the sample
    scales: Scales
