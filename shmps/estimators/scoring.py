"""Predictions for data in memory, in the calling process and without files."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmps.data.dialect import MAX_ROW_BYTES, fold
from shmps.data.features import mix
from shmps.data.files import Text
from shmps.data.lines.lines import UNNAMED, salts_of
from shmps.data.lines.scaling import Scaler
from shmps.data.parquet import to_text
from shmps.data.pieces import Table, read_dialect
from shmps.data.ragged import RaggedRows
from shmps.data.readers import make_batcher, make_encoder, make_rows
from shmps.data.schema import Schema
from shmps.data.threads import map_in_order
from shmps.estimators.matrices import spans
from shmps.linux import usable_cpus
from shmps.models.prediction import Predictor

_BYTES_AT_ONCE = 1 << 20

Floats = NDArray[np.float64]


class _HeldText(Text):
    content: memoryview

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self.content[offset : offset + len(buffer)]


class _Buffers(threading.local):
    def __init__(self, schema: Schema) -> None:
        self.rows, self.batcher = make_rows(schema), make_batcher(schema, labels=False)
        self.encoder = make_encoder(schema, labels=False)


class Scorer:
    """Several threads may use one at once."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.schema = predictor, predictor.schema
        self._own = _Buffers(self.schema)
        self._wanted = {fold(column.name) for column in self.schema.inputs}
        if self.schema.lines:
            self._scaler, self._salt = Scaler(self.schema.lines.scales), salts_of("libsvm", [UNNAMED])

    def score_table(self, table: Any) -> Floats:
        used = [position for position, name in enumerate(table.column_names) if fold(name) in self._wanted]
        if len(self._wanted) <= len(used) < table.num_columns:  # with fewer, the encoder names what is missing
            table = table.select(used)
        step = max(_BYTES_AT_ONCE * len(table) // max(table.get_total_buffer_size(), 1), 1)
        step = min(max(step, 256), _BYTES_AT_ONCE // 4 // table.num_columns + 1)
        return self._join(self._score_records, [batch for batch in table.to_batches(step) if batch.num_rows])

    def score_matrix(self, matrix: Any) -> Floats:
        return self._join(lambda span: self._score_span(matrix, *span), spans(matrix))

    def _join(self, score: Any, parts: list[Any]) -> Floats:
        if not parts:
            self._own.rows.clear()
            return self._score_rows()
        threads = min(usable_cpus(), len(parts)) if len(parts) > 1 else 1  # asking reads several files
        return np.concatenate(list(map_in_order(score, parts, threads)))

    def _score_records(self, batch: Any) -> Floats:
        content = memoryview(to_text(batch)).cast("B")
        if len(content) > MAX_ROW_BYTES and (half := batch.num_rows // 2):
            return np.concatenate([self._score_records(batch[:half]), self._score_records(batch[half:])])
        text = _HeldText("X", "", 0, len(content), tuple(batch.schema.names))
        text.content = content
        dialect = read_dialect(text, self.schema.settings, [], "")._replace(date_order=self.schema.date_order)
        self._own.rows.clear()
        table = Table(text, dialect, True, text.size, np.array([0, text.size]), batch.num_rows)
        self._own.encoder.append(self._own.rows, table, 0)
        return self._score_rows()

    def _score_span(self, matrix: Any, start: int, stop: int) -> Floats:
        bounds, rows = matrix.indptr[start : stop + 1], self._own.rows
        indices, values = (array[bounds[0] : bounds[-1]] for array in (matrix.indices, matrix.data))
        ends, present = bounds[1:] - bounds[0], (values != 0) & (values == values)
        if not present.all():
            indices, values, ends = indices[present], values[present], np.append(0, present.cumsum())[ends]
        assert isinstance(rows, RaggedRows)
        rows.clear()
        room = rows.reserve(stop - start, len(indices))
        room.ids[:], room.fields[:], room.ends[:] = mix(indices.astype(np.uint64) ^ self._salt), 0, ends
        room.values[:] = self._scaler.scale(room.ids, values.astype(np.float64))
        rows.commit(stop - start)
        return self._score_rows()

    def _score_rows(self) -> Floats:
        rows = self._own.rows
        return self.predictor.predict_batch(self._own.batcher.gather(rows, np.arange(rows.count)))
