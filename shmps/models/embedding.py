"""From a column's values to their learned embeddings. The table's ids are hashes, so only the encoder can tell them."""

from collections.abc import Iterator, Sequence
from typing import IO

import msgspec
import numpy as np

from shmps.data import Batch, reopen_dataset
from shmps.errors import InputError
from shmps.models.networks import EMBEDDINGS
from shmps.models.prediction import Path, Predictor
from shmps.models.scratch import Floats


def embed(predictor: Predictor, column: str, files: Path | Sequence[Path]) -> Iterator[Floats]:
    """For each row, the sum of the embeddings of that column's features. The files need no other column."""
    schema, snapshot = predictor.schema, predictor.snapshot
    if EMBEDDINGS not in snapshot or not snapshot.size(EMBEDDINGS).rows:
        raise InputError("the run has no embeddings: it is a linear model, or its linear part alone scored best")
    if schema.lines is not None:
        raise InputError("embed is for models trained on tables; export gives any model's embeddings by id")
    chosen = tuple(each for each in schema.inputs if each.name == column)
    if not chosen:
        raise InputError(f"the run has no column {column!r}; it has {', '.join(each.name for each in schema.inputs)}")
    others = tuple(each.name for each in schema.inputs if each.name != column)
    alone = msgspec.structs.replace(schema, columns=chosen, ignored=schema.ignored + others)

    def pool(batch: Batch) -> Floats:
        features = snapshot.lookup(EMBEDDINGS, batch.ids)[batch.index]
        if len(batch.values):
            features *= batch.values[:, None]
        pooled, filled = np.zeros((batch.rows, features.shape[1]), np.float32), np.diff(batch.offsets) > 0
        pooled[filled] = np.add.reduceat(features, batch.offsets[:-1][filled])
        return pooled

    with reopen_dataset(files, alone, labels=False) as data:
        yield from data.map(pool)


def write_embeddings(predictor: Predictor, column: str, files: Sequence[Path], output: IO[bytes]) -> None:
    """One line of comma-separated numbers for each row."""
    for rows in embed(predictor, column, files):
        np.savetxt(output, rows, fmt="%.9g", delimiter=",")
