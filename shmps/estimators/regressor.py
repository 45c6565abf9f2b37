"""The built-in models for numbers."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from shmps.data.schema import Schema
from shmps.errors import InputError
from shmps.estimators.estimator import Estimator, check_rows
from shmps.estimators.scoring import Floats


class Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    """Predicts a number from a frame, an array or a sparse matrix. The keywords are the settings of `shmps launch`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(X, y, sample_weight, going_on=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Go on from the model so far, for `epochs` or else one pass."""
        return self._fit(X, y, sample_weight, self.__sklearn_is_fitted__(), epochs=self.epochs or 1)

    def predict(self, X: Any) -> Floats:
        return self._score(X)

    def _fit(self, X: Any, y: Any, sample_weight: Any, going_on: bool, **settings: Any) -> Self:
        data = self._prepare(X, going_on)
        labels, weights = check_rows(data, y, sample_weight)
        try:
            amounts = labels.astype(np.float64)
        except (ValueError, TypeError) as error:
            raise InputError(f"y must hold numbers: {error}") from None
        if not (finite := np.isfinite(amounts)).all():
            raise InputError(f"y is missing or infinite at position {finite.argmin()}")
        self._train(data, amounts, getattr(y, "name", None), weights, going_on, task="regression", **settings)
        return self

    def _adopt_label(self, schema: Schema, notes: dict[str, Any], run: str) -> None:
        if schema.label.task != "regression":
            raise InputError(f"{run} predicts classes: load it with shmps.Classifier")
