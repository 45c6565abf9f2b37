"""From a trained model and files to predictions and metrics. Files are streamed, and parsed and scored in threads."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import IO

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

import shmps
from shmps.data import KERNELS, Batch, Schema, reopen_dataset
from shmps.errors import InputError
from shmps.kernels import build
from shmps.models.about import About
from shmps.models.metrics import BinaryMetrics, Metrics, MulticlassMetrics, RegressionMetrics, Report
from shmps.models.model import Ids
from shmps.models.networks import EMBEDDINGS
from shmps.models.scratch import Floats

Path = str | os.PathLike[str]


class Predictor:
    """A built-in model, from a run folder, whose job may still be running, or from a snapshot."""

    def __init__(self, run: "Path | shmps.Snapshot", skip_bad_rows: bool = False) -> None:
        self.snapshot = shmps.attach(run) if isinstance(run, str | os.PathLike) else run
        about = About.from_json(self.snapshot.about, "the snapshot" if run is self.snapshot else str(run))
        self.schema = Schema.from_json(about.schema)
        if skip_bad_rows:
            self.schema = replace(self.schema, settings=replace(self.schema.settings, skip_bad_rows=True))
        self.model = about.make_model()
        self._dense = {name: self.snapshot[name] for name in self.model.dense_names}
        self._linear_only = not (self.model.network and self.snapshot.size(EMBEDDINGS).rows)
        build([*KERNELS, *self.model.kernels])

    def predict_batch(self, batch: Batch) -> NDArray[np.float64]:
        return self.model.objective.predict(self.model.score(self._lookup, batch, self._linear_only))

    def _lookup(self, name: str, ids: Ids | None) -> Floats:
        return self._dense[name] if ids is None else self.snapshot.lookup(name, ids)

    def stream(self, files: Path | Sequence[Path]) -> Iterator[NDArray[np.float64]]:
        """The rows' predictions, in order, some thousands at a time."""
        with reopen_dataset(files, self.schema, labels=False) as data:
            yield from data.map(self.predict_batch)
            sys.stderr.writelines(f"{line}\n" for line in data.report_skipped())

    def predict(self, files: Path | Sequence[Path]) -> NDArray[np.float64]:
        """For each row, the positive class's probability, the value, or a line of the classes' probabilities."""
        nothing = self.model.objective.predict(np.empty((0, self.model.objective.outputs), np.float32))
        return np.concatenate([nothing, *self.stream(files)])

    def write(self, files: Path | Sequence[Path], output: IO[bytes]) -> None:
        """One line for each row: the likeliest class, or the fewest digits that read back as the same number."""
        lines = [" ".join(name.splitlines()).encode() + b"\n" for name in self.schema.label.classes]
        for predictions in self.stream(files):
            if predictions.ndim == 2:
                output.write(b"".join(map(lines.__getitem__, predictions.argmax(axis=1).tolist())))
            elif len(predictions):
                output.write(msgspec.json.encode(predictions.tolist())[1:-1].replace(b",", b"\n") + b"\n")

    def evaluate(self, files: Path | Sequence[Path]) -> Report:
        objective = self.model.objective
        metrics: Metrics = RegressionMetrics(unit=objective.scale)
        if objective.task != "regression":
            metrics = BinaryMetrics() if objective.task == "binary" else MulticlassMetrics()
        with reopen_dataset(files, self.schema) as data:
            for parts in data.map(lambda batch: (self.predict_batch(batch), batch.labels.copy(), batch.weights.copy())):
                metrics.add(*parts)
            sys.stderr.writelines(f"{line}\n" for line in data.report_skipped())
        if not metrics.weight:
            raise InputError("there is nothing to evaluate: no row has a label and a weight above 0")
        return metrics.report()
