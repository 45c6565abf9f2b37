"""What to train, and on what. Flags and TOML are generated from this, so it imports nothing heavy."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from shmps.errors import InputError


class TrainingSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the user says about the training. Whatever is left out is chosen from the data."""

    train: Annotated[tuple[str, ...], Meta(description="Files, folders or patterns to train on.")] = ()
    valid: Annotated[
        tuple[str, ...], Meta(description="Files that judge each epoch. Default: rows held out of the training files.")
    ] = ()
    model: Annotated[Literal["lr"], Meta(description="lr is logistic or linear regression.")] = "lr"
    epochs: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Passes over the data. Default: until the held-out loss stops falling."),
    ] = None
    batch_size: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="Rows in a step, over all workers. Default: from the data.")
    ] = None
    optimizer: Annotated[
        Literal["adagrad", "ftrl", "adam"] | None, Meta(description="Default: adagrad, or ftrl if l1 or l2 is set.")
    ] = None
    learning_rate: Annotated[
        Annotated[float, Meta(gt=0)] | None, Meta(description="The rate to start from. Default: from the data.")
    ] = None
    l1: Annotated[float, Meta(ge=0, description="FTRL's penalty that keeps weights at zero.")] = 0.0
    l2: Annotated[float, Meta(ge=0, description="FTRL's penalty that keeps weights small.")] = 0.0

    def __post_init__(self) -> None:
        for name in ("learning_rate", "l1", "l2"):
            if not math.isfinite(getattr(self, name) or 0):
                raise InputError(f"{name} must be finite")
        if (self.l1 or self.l2) and self.optimizer not in (None, "ftrl"):
            raise InputError(f"l1 and l2 need the optimizer ftrl, not {self.optimizer}")
