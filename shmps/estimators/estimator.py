"""What classifiers and regressors share. Training writes the data to a temporary file and launches the usual job."""

import inspect
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow.parquet
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from shmps import config
from shmps.data.dialect import find_name
from shmps.data.schema import Schema
from shmps.data.spool import Spool
from shmps.errors import InputError, unknown_name
from shmps.estimators.frames import as_column, as_table
from shmps.estimators.matrices import as_matrix, write_libsvm
from shmps.estimators.run import HeldRun
from shmps.estimators.scoring import Floats, Scorer
from shmps.models.prediction import Predictor
from shmps.settings import RESTARTS

_ABOUT_FILES = "train valid label weight no_header format separator decimal skip_bad_rows task positive start_from"
_ABOUT_FOLDERS = "out overwrite resume checkpoint_every checkpoint_seconds keep snapshot_every keep_snapshots"
DEFAULTS = {
    name: setting.default
    for name, setting in config.SETTINGS.items()
    if name not in f"{_ABOUT_FILES} {_ABOUT_FOLDERS}".split()
} | {"restarts": RESTARTS, "verbose": False}


class Estimator(BaseEstimator):  # type: ignore[misc]
    epochs: int | None
    verbose: bool

    def __init__(self, **settings: Any) -> None:
        for name in settings.keys() - DEFAULTS.keys():
            raise TypeError(unknown_name("parameter", name, DEFAULTS))
        self.__dict__.update(DEFAULTS | settings)

    # scikit-learn finds an estimator's parameters in its signature.
    vars(__init__)["__signature__"] = inspect.Signature(
        [
            inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD),
            *(inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=value) for key, value in DEFAULTS.items()),
        ]
    )

    @classmethod
    def load(cls, run: str | os.PathLike[str]) -> Self:
        """The saved model of a run folder, which is not needed afterwards."""
        held, snapshot = HeldRun.read(run)
        notes, scorer = held.read_notes(run), Scorer(Predictor(snapshot))
        settings = {name: value for name, value in notes.get("settings", {}).items() if name in DEFAULTS}
        estimator = cls(**settings or {"model": snapshot.about["model"]})
        estimator._adopt_label(scorer.schema, notes, str(run))
        estimator._adopt(held, scorer, notes.get("columns") or _columns_of(scorer.schema), notes.get("width"))
        return estimator

    def save(self, run: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a run folder, which the commands read like any other."""
        check_is_fitted(self)
        notes = {"settings": self._changed_settings(), "columns": self._columns, "width": self._width}
        self._run.write(run, notes | self._label_notes(), overwrite)

    def _adopt_label(self, schema: Schema, notes: dict[str, Any], run: str) -> None:
        raise NotImplementedError

    def _label_notes(self) -> dict[str, Any]:
        return {}

    def _adopt(self, run: HeldRun, scorer: Scorer, columns: list[str] | None, width: int | None) -> None:
        """`columns` are the names that an array's columns stand for, and `width` is a matrix's."""
        self._run, self._scorer, self._columns, self._width = run, scorer, columns, width
        self.__dict__.pop("feature_names_in_", None)
        if columns and not all(map(str.isdecimal, columns)):
            self.feature_names_in_ = np.array(columns, object)
        if columns or width:
            self.n_features_in_ = len(columns) if columns else width

    def _changed_settings(self) -> dict[str, Any]:
        given = {name: value for name, value in self.get_params().items() if value is not DEFAULTS[name]}
        checked = {name: config.SETTINGS[name].convert(value) for name, value in given.items() if name != "verbose"}
        return {name: value for name, value in checked.items() if value != DEFAULTS[name]}

    def _prepare(self, X: Any, going_on: bool) -> Any:
        """A sparse matrix or an Arrow table: whichever the model was trained on."""
        if not going_on:
            return as_matrix(X) if sparse.issparse(X) else as_table(X)
        if not (lines := self._scorer.schema.lines):
            return as_table(X.toarray() if sparse.issparse(X) else X, self._columns)
        if lines.format != "libsvm":
            raise InputError(f"the model was trained on {lines.format} text, which has no columns: use shmps predict")
        matrix = as_matrix(X)
        if self._width not in (None, matrix.shape[1]):
            raise InputError(f"X has {matrix.shape[1]} columns, but the model was trained on {self._width}")
        return matrix

    def _train(
        self, data: Any, labels: Any, name: Any, weights: Floats | None, going_on: bool, **settings: Any
    ) -> None:
        """`name` is the label's, if it has one."""
        settings = self._changed_settings() | settings
        earlier = self._scorer.schema if going_on else None
        with tempfile.TemporaryDirectory(prefix="shmps-", dir=Spool().folder) as temporary:
            file, out, old = (Path(temporary, part) for part in ("X", "run", "earlier"))
            if sparse.issparse(data):
                with file.open("wb") as target:
                    write_libsvm(data, labels, weights, target)
                settings |= {} if earlier else {"format": "libsvm"}
            else:
                settings |= _write_parquet(data, labels, name, weights, earlier, file)
            if earlier:
                self._run.write(old, None)
                settings["start_from"] = old
            try:
                config.launch_training(settings | {"train": file, "out": out}, False, quiet=not self.verbose)
            except InputError as error:
                raise InputError(str(error).replace(str(file), "X").replace(str(old), "the model")) from None
            run, snapshot = HeldRun.read(out)
        shape = (None, data.shape[1]) if sparse.issparse(data) else (data.column_names, None)
        self._adopt(run, Scorer(Predictor(snapshot)), *((self._columns, self._width) if going_on else shape))

    def _score(self, X: Any) -> Floats:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        data = self._prepare(X, going_on=True)
        return self._scorer.score_matrix(data) if sparse.issparse(data) else self._scorer.score_table(data)

    def __sklearn_is_fitted__(self) -> bool:
        return "_run" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_scorer"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(DEFAULTS | state)
        if self.__sklearn_is_fitted__():
            with tempfile.TemporaryDirectory(prefix="shmps-", dir=Spool().folder) as temporary:
                self._run.write(temporary, None)
                self._scorer = Scorer(Predictor(temporary))


def check_rows(data: Any, y: Any, sample_weight: Any) -> tuple[NDArray[Any], Floats | None]:
    """The labels and the weights as flat arrays."""
    rows, labels = data.shape[0], np.asarray(y)
    if labels.shape not in ((rows,), (rows, 1)):
        raise InputError(f"y must have one label for each of the {rows:,} rows of X, but its shape is {labels.shape}")
    if not rows:
        raise InputError("X has no rows")
    if sample_weight is None:
        return labels.ravel(), None
    weights = np.asarray(sample_weight, np.float64)
    if weights.shape not in ((), (rows,)) or not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise InputError("sample_weight must have a number from 0 up for each row, and not only zeros")
    return labels.ravel(), weights * np.ones(rows)


def _write_parquet(
    table: Any, labels: Any, name: Any, weights: Floats | None, earlier: Schema | None, file: Path
) -> dict[str, str]:
    """Gives the settings that name the added columns."""
    label = earlier.label.name if earlier else _free_name(name, "label", table.column_names)
    added, settings = {label: labels}, {"label": label}
    if earlier and earlier.weight:
        added[earlier.weight] = np.ones(len(table)) if weights is None else weights
    elif weights is not None:
        settings["weight"] = _free_name(None, "weight", [*table.column_names, label])
        added[settings["weight"]] = weights
    table = table.drop_columns([column for column in added if column in table.column_names])
    for column, values in added.items():
        table = table.append_column(column, as_column(values) if isinstance(values, np.ndarray) else values)
    pyarrow.parquet.write_table(table, file, compression="none", use_dictionary=False, write_statistics=False)
    return settings


def _free_name(given: Any, usual: str, taken: Sequence[str]) -> str:
    name = given.strip() if isinstance(given, str) and given.strip() else usual
    while find_name(name, taken) is not None:
        name += "_"
    return name


def _columns_of(schema: Schema) -> list[str] | None:
    """For a run from files: the columns that it uses, or all but the label if they are numbered."""
    if schema.lines:
        return None
    names = [column.name for column in schema.inputs]
    return sorted([*names, *schema.ignored], key=int) if schema.settings.no_header else names
