"""Counts of a classifier's predictions, from which a report draws its ROC curve and its calibration."""

from typing import Any

import numpy as np

from shmps.data.batch import Batch
from shmps.models.objective import Objective
from shmps.models.scratch import Floats

_BINS, _MOST_LOG_ODDS = 240, 12.0


class Curves:
    """With several classes, each class of each row counts as one prediction."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.counts = np.zeros((2, _BINS))  # of the wrong and the right, by log odds

    def add(self, scores: Floats, batch: Batch, most_rows: int) -> None:
        if self._objective.task == "regression" or not batch.rows:
            return
        rows = slice(None, None, 1 + batch.rows * self._objective.outputs // most_rows)
        chances, labels = self._objective.predict(scores[rows]), batch.labels[rows]
        chances = np.nan_to_num(chances.reshape(len(labels), -1)).clip(1e-9, 1 - 1e-9)
        right = labels[:, None] == (np.arange(chances.shape[1]) if self._objective.task == "multiclass" else 1)
        places = ((np.log(chances / (1 - chances)) / _MOST_LOG_ODDS + 1) * (_BINS / 2)).clip(0, _BINS - 1).astype(int)
        weights = np.repeat(batch.weights[rows], chances.shape[1]) if len(batch.weights) else None
        self.counts += np.bincount((places + _BINS * right).ravel(), weights, 2 * _BINS).reshape(2, _BINS)


def as_facts(counts: Any) -> dict[str, Any]:
    """For the metrics log: the bins that are not empty, by rising probability."""
    used = np.flatnonzero(counts.any(0))
    chances = 1 / (1 + np.exp(-((used + 0.5) / (_BINS / 2) - 1) * _MOST_LOG_ODDS))
    return {
        "probability": chances.round(7).tolist(),
        "negatives": counts[0, used].tolist(),
        "positives": counts[1, used].tolist(),
    }
