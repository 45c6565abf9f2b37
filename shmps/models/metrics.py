"""How good predictions are, gathered batch by batch. The definitions are scikit-learn's, also for weighted rows."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]
Weights = NDArray[Any]  # empty when all are 1
Report = dict[str, float | None]

EPSILON = float(np.finfo(np.float64).eps)
CHUNK_ROWS = 1 << 20
UNWEIGHTED = np.empty(0)


class Metrics:
    """Weighted means over the rows."""

    def __init__(self) -> None:
        self.rows, self.weight = 0, 0.0
        self._sums: dict[str, float] = {}

    def add(self, predictions: Numbers, labels: Numbers, weights: Weights = UNWEIGHTED) -> None:
        self.rows += len(labels)
        self.weight += float(weights.sum(dtype=np.float64)) if len(weights) else len(labels)
        for name, values in self._measure(predictions, labels).items():
            total = (values * weights if len(weights) else values).sum(dtype=np.float64)
            self._sums[name] = self._sums.get(name, 0.0) + float(total)

    def report(self) -> Report:
        means = {name: total / self.weight for name, total in self._sums.items()}
        return {"rows": self.rows, **self._conclude(means)}

    def _measure(self, predictions: Numbers, labels: Numbers) -> dict[str, NDArray[Any]]:
        raise NotImplementedError

    def _conclude(self, means: dict[str, float]) -> Report:
        return dict(means)


def _log_losses(likelihoods: Numbers) -> Numbers:
    losses: Numbers = -np.log(likelihoods.clip(EPSILON, 1 - EPSILON))
    return losses


class MulticlassMetrics(Metrics):
    def _measure(self, predictions: Numbers, labels: Numbers) -> dict[str, NDArray[Any]]:
        likelihoods = predictions[np.arange(len(labels)), labels.astype(np.intp)]
        return {"log_loss": _log_losses(likelihoods), "accuracy": predictions.argmax(axis=1) == labels}


class BinaryMetrics(Metrics):
    """An exact AUC needs every prediction, so this keeps eight bytes for each row, and its weight."""

    def __init__(self) -> None:
        super().__init__()
        self._negatives: list[tuple[Numbers, Weights]] = []
        self._positives: list[tuple[Numbers, Weights]] = []

    def add(self, predictions: Numbers, labels: Numbers, weights: Weights = UNWEIGHTED) -> None:
        super().add(predictions, labels, weights)
        for kept, chosen in ((self._positives, labels == 1), (self._negatives, labels != 1)):
            kept.append((predictions.compress(chosen), weights.compress(chosen) if len(weights) else UNWEIGHTED))

    def _measure(self, predictions: Numbers, labels: Numbers) -> dict[str, NDArray[Any]]:
        misses = np.abs(predictions - labels)
        return {
            "log_loss": _log_losses(np.abs(predictions - (1 - labels))),
            "accuracy": (predictions > 0.5) == labels,
            "rmse": misses * misses,
        }

    def _conclude(self, means: dict[str, float]) -> Report:
        auc = area_under_curve(*_in_order(self._positives), *_in_order(self._negatives))
        return {"auc": auc, **means, "rmse": math.sqrt(means["rmse"])}


class RegressionMetrics(Metrics):
    """Errors are added up in multiples of `unit`, so that their squares stay in range whatever the label's scale."""

    def __init__(self, unit: float) -> None:
        super().__init__()
        self.unit = unit

    def _measure(self, predictions: Numbers, labels: Numbers) -> dict[str, NDArray[Any]]:
        errors = (predictions - labels) / self.unit
        return {"rmse": np.square(errors), "mae": np.abs(errors)}

    def _conclude(self, means: dict[str, float]) -> Report:
        return {"rmse": math.sqrt(means["rmse"]) * self.unit, "mae": means["mae"] * self.unit}


def _in_order(parts: list[tuple[Numbers, Weights]]) -> tuple[Numbers, Weights]:
    predictions = np.concatenate([some for some, _ in parts])
    if not any(len(weights) for _, weights in parts):
        predictions.sort()
        return predictions, UNWEIGHTED
    weights = np.concatenate([given if len(given) else np.ones(len(some)) for some, given in parts], dtype=np.float64)
    order = predictions.argsort()
    return predictions[order], weights[order]


def area_under_curve(positives: Numbers, above: Weights, negatives: Numbers, below: Weights) -> float | None:
    """The weighted share of pairs in the right order, with a tie as half, from sorted numbers. None without pairs."""
    running = np.concatenate([[0], below.cumsum()])
    pairs = float((above.sum() if len(above) else len(positives)) * (running[-1] if len(below) else len(negatives)))
    halves = 0.0
    for start in range(0, len(positives), CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        for places in (
            negatives.searchsorted(positives[chunk], "left"),
            negatives.searchsorted(positives[chunk], "right"),
        ):
            beaten = running[places] if len(below) else places
            halves += float((beaten * above[chunk] if len(above) else beaten).sum())
    return halves / (2 * pairs) if pairs else None
