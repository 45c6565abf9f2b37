"""The rules that choose from the data whatever the user left open.

Gradients are summed over a step's rows and labels are standardised, so none of this depends on the mode, the number of
workers or the label's unit.
"""

import math
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, structs

import shmps
from shmps.models.settings import TrainingSettings

if TYPE_CHECKING:
    from shmps.optimizers import Optimizer

SMALL_DATA_ROWS = 100_000  # below this, a second training is quick, and the held-out rows would be missed
WARM_UP_ROWS = 12_000
TYPICAL_EPOCHS = 8
FEWEST_STEPS = 256
SMALLEST_BATCH = 8
LARGEST_SHARE = 8192  # a worker's rows in a step: more would push its ids out of the processor's cache
LARGEST_SHARE_WITH_LAYERS = 1024
FACTORS = 16
TYPICAL_NOISE = 0.1
WIDE = 100  # features in a row


class NetworkPlan(Struct, frozen=True, kw_only=True):
    """For what a model has besides its linear part."""

    width: int  # of an embedding
    hidden: tuple[int, ...]
    batch_size: int
    rate: float  # of the embeddings
    damping: float
    spread: float  # an embedding starts uniform within this of zero
    decay: float  # paid once in a step however often an id comes, so it holds back the rare ids
    layer_rate: float
    seed: int = 0
    linear_first: bool = False  # the linear part is trained alone before the network joins it
    grace: int  # epochs in which the network need not gain, as it starts from nearly nothing
    least_gain: float  # of the linear part's held-out loss, for the network to be refitted

    def make_optimizer(self, kind: str) -> "Optimizer":
        """Never FTRL, which would start each embedding over from zero."""
        if kind == "adam":
            return shmps.LazyAdam(self.rate)
        return shmps.Adagrad(self.rate, initial_state=self.damping, rowwise=True, weight_decay=self.decay)


class Plan(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Every number that shapes the training. A run stores it, and resumes only under the same one."""

    epochs: int | None  # None stops early
    batch_size: int
    workers: int
    optimizer: Literal["adagrad", "ftrl", "adam"]
    learning_rate: float
    damping: float  # where an id's sum of squared gradients starts: the higher, the less a rare id learns in an epoch
    l1: float
    l2: float
    holdout: float  # the share of the training rows that judges each epoch
    warm_up: int  # epochs before the first that is judged
    patience: int  # epochs in a row without a gain that end the search
    refit: bool  # after the search, train again on all rows
    mean_weight: float = 1.0  # of a row
    admit: int = 0
    max_idle: int | None = None
    max_size: float | None = None
    network: NetworkPlan | None = None

    @property
    def linear_first(self) -> bool:
        return self.network is not None and self.network.linear_first

    def share(self, linear_only: bool) -> int:
        """One worker's rows in a step."""
        size = self.network.batch_size if self.network and not linear_only else self.batch_size
        return math.ceil(size / self.workers)

    def make_optimizer(self) -> "Optimizer":
        if self.optimizer == "ftrl":
            return shmps.FTRL(self.learning_rate, l1=self.l1, l2=self.l2, initial_state=self.damping)
        if self.optimizer == "adam":
            return shmps.LazyAdam(self.learning_rate)
        return shmps.Adagrad(self.learning_rate, initial_state=self.damping)


def choose_plan(
    settings: TrainingSettings,
    *,
    rows: int,
    width: int,
    workers: int,
    from_scratch: bool,
    has_network: bool = False,
    seed: int = 0,
    mean_weight: float = 1.0,
    positives: float | None = None,
) -> Plan:
    """`rows` may be an estimate, and `width` is the number of features in a row.

    `has_network` is said of the run to start from, and `positives` is a binary label's mean.
    """
    passes = min(settings.epochs or TYPICAL_EPOCHS, TYPICAL_EPOCHS)
    optimizer = settings.optimizer or ("ftrl" if settings.l1 or settings.l2 else "adagrad")
    small = rows < SMALL_DATA_ROWS
    holds_out = settings.epochs is None and not settings.valid
    refit = holds_out and small and from_scratch
    # A row's features all move at once, so the noise in its score grows with the root of their number.
    rate = (0.05 if optimizer == "adam" else 0.8) / math.sqrt(width + 1)
    plan = Plan(
        epochs=settings.epochs,
        batch_size=settings.batch_size
        or min(max(rows * passes // FEWEST_STEPS, SMALLEST_BATCH), LARGEST_SHARE * workers),
        workers=workers,
        optimizer=optimizer,
        learning_rate=settings.learning_rate or rate,
        # A rare id moves by rate / sqrt(damping) each time it is seen: keep that much the same over the whole run.
        damping=min(10.0 * passes**2, 200.0),
        l1=settings.l1,
        l2=settings.l2,
        holdout=0.2 if refit else 0.1 if holds_out else 0.0,
        # A few held-out rows may favour the very first epoch by chance, and so few rows learn little in one.
        warm_up=min(int(math.sqrt(WARM_UP_ROWS / max(rows, 1))), 8) if holds_out and from_scratch else 0,
        patience=3 if small else 2,
        refit=refit,
        mean_weight=mean_weight,
        admit=settings.admit,
        max_idle=settings.max_idle,
        max_size=settings.max_size,
    )
    if settings.model in (None, "lr"):
        return plan
    noise = TYPICAL_NOISE if positives is None else positives * (1 - positives)
    network = choose_network(settings, plan, rows, width, plan.learning_rate / rate, noise)
    linear_first = settings.epochs is None and not has_network
    return structs.replace(plan, network=structs.replace(network, seed=seed, linear_first=linear_first))


def choose_network(
    settings: TrainingSettings, plan: Plan, rows: int, width: int, haste: float, noise: float
) -> NetworkPlan:
    """`haste` is the user's learning rate over the default one. `noise` is the expected square of a row's slope."""
    perceptron, small = settings.model == "mlp", rows < SMALL_DATA_ROWS
    usual = (256, 128) if (width >= WIDE if perceptron else not small) else (64, 32)
    hidden = () if settings.model == "fm" else tuple(map(int, settings.hidden)) or usual
    largest = (LARGEST_SHARE_WITH_LAYERS if hidden else LARGEST_SHARE) * plan.workers
    rate = 0.4 / math.sqrt(width + 1)
    if not perceptron:
        rate = min(rate, 1.5 / (width + 1))  # the pairs of a row grow with the square of its features
    damping, passes = 50 * noise, min(settings.epochs or 1, TYPICAL_EPOCHS)
    if settings.epochs:
        # Nothing ends the training before rare ids are learned by heart, and the linear part has yet to settle.
        rate, damping = rate / 2, 5 * noise * plan.damping
    return NetworkPlan(
        width=hidden[0] if perceptron else settings.factors or FACTORS,
        hidden=hidden,
        batch_size=settings.batch_size or min(max(rows * passes // FEWEST_STEPS, 4 * SMALLEST_BATCH), largest),
        rate=haste * rate * (0.05 if plan.optimizer == "adam" else 1),
        damping=damping,
        spread=1 / math.sqrt(width + 1) if perceptron else rate / 2,
        decay=1.2 * noise,
        layer_rate=haste * 0.001,
        grace=3 if small else 1,
        least_gain=0.5 / math.sqrt(max(rows, 1)) if plan.refit else 0.0,
    )
