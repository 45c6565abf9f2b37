"""The built-in models for classes."""

from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import ClassifierMixin

from shmps.data.labels import is_number, normalize
from shmps.data.schema import Schema
from shmps.errors import InputError
from shmps.estimators.estimator import Estimator, check_rows
from shmps.estimators.scoring import Floats


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """Predicts a class from a frame, an array or a sparse matrix. The keywords are the settings of `shmps launch`."""

    classes_: NDArray[Any]
    _spellings: list[str]  # what the run calls each of `classes_`

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(X, y, None, sample_weight, going_on=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Go on from the model so far, for `epochs` or else one pass. The first call needs `classes` if y lacks any."""
        return self._fit(X, y, classes, sample_weight, self.__sklearn_is_fitted__(), epochs=self.epochs or 1)

    def predict_proba(self, X: Any) -> Floats:
        """A column for each of `classes_`."""
        scores = self._score(X)
        return (scores if scores.ndim == 2 else np.column_stack([1 - scores, scores]))[:, self._order]

    def predict(self, X: Any) -> NDArray[Any]:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]  # type: ignore[no-any-return]

    def _fit(self, X: Any, y: Any, declared: Any, sample_weight: Any, going_on: bool, **settings: Any) -> Self:
        data = self._prepare(X, going_on)
        labels, weights = check_rows(data, y, sample_weight)
        seen, codes = _group(labels)
        classes = self.classes_ if going_on else seen if declared is None else _group(np.asarray(declared))[0]
        if going_on and declared is not None and set(np.asarray(declared).tolist()) != set(classes.tolist()):
            raise InputError(f"classes must stay {classes.tolist()}")
        if len(classes) < 2:
            raise InputError(f"y has only one class, {classes.tolist()[0]!r}: there is nothing to learn")
        positions = {name: position for position, name in enumerate(classes.tolist())}
        if strangers := [name for name in seen.tolist() if name not in positions]:
            raise InputError(f"y holds {strangers[0]!r}, which is none of the model's classes")
        codes = np.array([positions[name] for name in seen.tolist()])[codes]
        spellings = self._spellings if going_on else _spell(classes, numbers_only=sparse.issparse(data))
        if not going_on:
            settings |= {"task": "multiclass" if len(classes) > 2 else "binary"}
            if len(absent := np.setdiff1d(np.arange(len(classes)), codes)):  # each gets a row that weighs nothing
                rows = np.append(np.arange(len(codes)), np.zeros_like(absent))
                weights = np.append(np.ones(len(codes)) if weights is None else weights, np.zeros(len(absent)))
                data, codes = data[rows] if sparse.issparse(data) else data.take(rows), np.append(codes, absent)
        self._train(data, pa.array(spellings).take(codes), getattr(y, "name", None), weights, going_on, **settings)
        self._set_classes(classes, spellings, self._scorer.schema)
        return self

    def _set_classes(self, classes: NDArray[Any], spellings: list[str], schema: Schema) -> None:
        positions = {normalize(name): position for position, name in enumerate(schema.label.classes)}
        self.classes_, self._spellings = classes, spellings
        self._order = np.array([positions[normalize(name)] for name in spellings])

    def _label_notes(self) -> dict[str, Any]:
        plain = [name if isinstance(name, int | float) else str(name) for name in self.classes_.tolist()]
        return {"classes": plain, "spellings": self._spellings}

    def _adopt_label(self, schema: Schema, notes: dict[str, Any], run: str) -> None:
        if schema.label.task == "regression":
            raise InputError(f"{run} predicts a number: load it with shmps.Regressor")
        if notes:
            self._set_classes(np.array(notes["classes"]), notes["spellings"], schema)
            return
        classes = _as_values(schema.label.classes)
        order = classes.argsort()
        self._set_classes(classes[order], [schema.label.classes[position] for position in order], schema)


def _group(labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """The distinct labels in order, and each row's place among them. Arrow hashes where NumPy would sort all rows."""
    try:
        encoded = pa.array(labels, from_pandas=True).dictionary_encode()
    except pa.ArrowException as error:
        raise InputError(f"y must hold labels of one type: {error}") from None
    if encoded.null_count:
        raise InputError(f"y is missing at position {encoded.is_null().index(True)}")
    distinct = encoded.dictionary.to_numpy(zero_copy_only=False).astype(labels.dtype)
    classes, places = np.unique(distinct, return_inverse=True)
    if classes.dtype.kind == "f" and len(classes) > 2 and (classes != np.rint(classes)).any():
        raise InputError("y holds continuous numbers, not classes: use shmps.Regressor")
    return classes, places[encoded.indices.to_numpy()]


def _spell(classes: NDArray[Any], numbers_only: bool) -> list[str]:
    """As in a file, so that the commands read the user's own; by position where a file could not tell them apart."""
    spellings = list(map(str, classes.tolist()))
    words = set(map(normalize, spellings))
    if len(words - {""}) < len(spellings) or (numbers_only and not all(map(is_number, words))):
        return list(map(str, range(len(classes))))
    return spellings


def _as_values(spellings: tuple[str, ...]) -> NDArray[Any]:
    """Numbers and truth values as a frame's reader would give them."""
    words = [normalize(name) for name in spellings]
    if all(map(is_number, words)):
        return np.array([float(word) if "." in word or "e" in word else int(word) for word in words])
    return np.array([word == "true" for word in words] if set(words) == {"true", "false"} else spellings)
