"""What to train, and on what. Flags and TOML are generated from this, so it imports nothing heavy."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from shmps.errors import InputError

MOST_IDLE_RUNS = 1000
MOST_WIDTH = 4096


class TrainingSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the user says about the training. Whatever is left out is chosen from the data."""

    train: Annotated[tuple[str, ...], Meta(description="Files, folders or patterns to train on.")] = ()
    valid: Annotated[
        tuple[str, ...], Meta(description="Files that judge each epoch. Default: rows held out of the training files.")
    ] = ()
    model: Annotated[
        Literal["lr", "fm", "deepfm", "mlp"] | None,
        Meta(description="lr is logistic or linear regression; the others add to it. Default: lr, or that of --from."),
    ] = None
    factors: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(description="The width of an embedding in fm and deepfm. Default: 16."),
    ] = None
    hidden: Annotated[
        tuple[str, ...],
        Meta(description="The widths of the layers in deepfm and mlp, such as 256,128. Default: from the data."),
    ] = ()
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
    admit: Annotated[
        int, Meta(ge=0, le=65_535, description="An id gets weights only once it has been in this many batches.")
    ] = 0
    max_idle: Annotated[
        Annotated[int, Meta(ge=1, le=MOST_IDLE_RUNS)] | None,
        Meta(description="Drop the ids seen in none of this many runs: this one, and those before it by --from."),
    ] = None
    max_size: Annotated[
        Annotated[float, Meta(ge=0.001, le=1e6)] | None,
        Meta(description="Megabytes for the ids and their weights. At about this size, new ids are left out."),
    ] = None

    def __post_init__(self) -> None:
        for name in ("learning_rate", "l1", "l2"):
            if not math.isfinite(getattr(self, name) or 0):
                raise InputError(f"{name} must be finite")
        if (self.l1 or self.l2) and self.optimizer not in (None, "ftrl"):
            raise InputError(f"l1 and l2 need the optimizer ftrl, not {self.optimizer}")
        if not all(width.strip().isdecimal() and 1 <= int(width) <= MOST_WIDTH for width in self.hidden):
            raise InputError(f"hidden must be widths from 1 to {MOST_WIDTH}, such as 256,128, not {self.hidden!r}")

    @property
    def caching(self) -> Literal["use", "fill"]:
        """Storing batches would slow a single pass."""
        return "use" if self.epochs == 1 else "fill"

    def check_model(self) -> None:
        """Once the model is known."""
        for name, models in (("factors", ("fm", "deepfm")), ("hidden", ("deepfm", "mlp"))):
            if getattr(self, name) and self.model not in models:
                raise InputError(f"{name} is for the models {' and '.join(models)}, not {self.model or 'lr'}")
