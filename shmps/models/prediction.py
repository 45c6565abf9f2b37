"""From a trained model and files to predictions and metrics. Files are streamed, and parsed and scored in threads."""

import os
from collections.abc import Iterator, Sequence
from typing import IO

import msgspec
import numpy as np
from numpy.typing import NDArray

import shmps
from shmps.data import KERNELS, Batch, Schema, reopen_dataset
from shmps.kernels import build
from shmps.models.about import About
from shmps.models.metrics import BinaryMetrics, RegressionMetrics, Report

Path = str | os.PathLike[str]


class Predictor:
    """A built-in model, from a run folder, whose job may still be running, or from a snapshot."""

    def __init__(self, run: "Path | shmps.Snapshot") -> None:
        self.snapshot = shmps.attach(run) if isinstance(run, str | os.PathLike) else run
        about = About.from_json(self.snapshot.about, "the snapshot" if run is self.snapshot else str(run))
        self.schema = Schema.from_json(about.schema)
        self.model = about.make_model()
        build([*KERNELS, *self.model.kernels])

    def predict_batch(self, batch: Batch) -> NDArray[np.float64]:
        return self.model.objective.predict(self.model.score(self.snapshot.lookup, batch))

    def stream(self, files: Path | Sequence[Path]) -> Iterator[NDArray[np.float64]]:
        """The rows' predictions, in order, some thousands at a time."""
        with reopen_dataset(files, self.schema, labels=False) as data:
            yield from data.map(self.predict_batch)

    def predict(self, files: Path | Sequence[Path]) -> NDArray[np.float64]:
        """For each row, the positive class's probability or the value."""
        return np.concatenate([np.empty(0), *self.stream(files)])

    def write(self, files: Path | Sequence[Path], output: IO[bytes]) -> None:
        """One line for each row, with the fewest digits that read back as the same number."""
        for predictions in self.stream(files):
            output.write(msgspec.json.encode(predictions.tolist())[1:-1].replace(b",", b"\n") + b"\n")

    def evaluate(self, files: Path | Sequence[Path]) -> Report:
        objective = self.model.objective
        metrics = BinaryMetrics() if objective.binary else RegressionMetrics(unit=objective.scale)
        with reopen_dataset(files, self.schema) as data:
            for predictions, labels in data.map(lambda batch: (self.predict_batch(batch), batch.labels.copy())):
                metrics.add(predictions, labels)
        return metrics.report()
