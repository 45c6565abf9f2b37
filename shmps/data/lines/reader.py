"""Pieces of a file of lines to ragged rows."""

import numpy as np

from shmps.data.classes import ClassReader, explain_label
from shmps.data.lines.lines import Lines
from shmps.data.lines.parser import IGNORED
from shmps.data.lines.scaling import Scaler
from shmps.data.lines.table import LineTable
from shmps.data.ragged import RaggedRows
from shmps.data.schema import Schema


class LineEncoder:
    """Encodes pieces by one schema. It reuses its buffers, so each thread needs its own."""

    def __init__(self, schema: Schema, labels: bool) -> None:
        assert schema.lines
        fields = {column.name: field for field, column in enumerate(schema.columns)}
        self._lines = Lines(schema.lines.format, fields | dict.fromkeys(schema.ignored, IGNORED), len(fields) - 1)
        self._schema, self._labels, self._may_skip = schema, labels, schema.settings.skip_bad_rows
        self._scaler, self._has_listed = Scaler(schema.lines.scales), bool(schema.lines.scales.ids)
        self._classes = ClassReader(schema.label)

    def append(self, rows: RaggedRows, table: LineTable, piece: int, pieces: int = 1) -> None:
        """Add the rows of some consecutive pieces to `rows`."""
        lines = self._lines
        lines.load(table, piece, pieces, rows.skipped, self._may_skip, self._labels)
        if self._labels and self._schema.label.task != "regression":
            self._read_classes(rows)
        room = rows.reserve(len(lines.ends), len(lines.keys))
        room.ids[:], room.fields[:], room.ends[:] = lines.keys, lines.fields, lines.ends
        room.values[:] = self._scaler.scale(lines.keys, lines.values) if lines.valued or self._has_listed else 1
        room.labels[:], room.weights[:] = (lines.labels, lines.weights) if self._labels else (0, 1)
        rows.commit(len(lines.ends))

    def _read_classes(self, rows: RaggedRows) -> None:
        lines = self._lines
        classes = self._classes.read(lines.labels.view(np.uint64), lines.label)
        strangers = classes < 0
        if count := np.count_nonzero(strangers):
            row = int(strangers.argmax())
            problem = explain_label(lines.label(row), self._schema.label)
            rows.skipped.add(lines.complaint(row, problem), self._may_skip, int(count))
        lines.labels[:] = classes
        lines.leave_out(strangers)
