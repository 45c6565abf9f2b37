"""A file of lines, divided into pieces. Every line break ends a row, so each worker finds its own cuts."""

import codecs
from typing import NamedTuple

import numpy as np

from shmps.data.files import Text
from shmps.data.pieces import line_start_after
from shmps.errors import InputError

_PIECE_ROWS = 1024
_PROBES, _PROBE_BYTES = 64, 1 << 14
_USUAL_ROW_BYTES = 1000


class LineTable(NamedTuple):
    text: Text
    newline: str
    start: int
    piece_bytes: int
    rows: int  # an estimate, in which comments count

    @staticmethod
    def divide(text: Text, most_piece_bytes: int) -> "LineTable":
        step = max(text.size // _PROBES, _PROBE_BYTES)
        seen = b"".join(text.read(at, _PROBE_BYTES) for at in range(0, text.size, step))
        if b"\0" in seen[:1024].partition(b"\n")[0]:
            raise InputError(f"{text.name} is not UTF-8 text")
        newline = "\r" if seen.count(b"\r") > 2 * seen.count(b"\n") else "\n"
        breaks = np.flatnonzero(np.frombuffer(seen + newline.encode(), np.uint8) == ord(newline))
        lines = int(np.count_nonzero(np.diff(breaks, prepend=-1) > 1 + (b"\r\n" in seen)))
        row_bytes = max(len(seen), 1) / max(lines, 1)
        piece_bytes = int(max(min(_PIECE_ROWS * row_bytes, most_piece_bytes), row_bytes))
        start = len(codecs.BOM_UTF8) * seen.startswith(codecs.BOM_UTF8)
        return LineTable(text, newline, start, piece_bytes, round(text.size / row_bytes) if lines else 0)

    @property
    def pieces(self) -> int:
        return -((self.start - self.text.size) // self.piece_bytes)

    def cut(self, piece: int) -> int:
        """Where a piece starts, and the one before it stops."""
        offset = self.start + piece * self.piece_bytes
        return line_start_after(self.text, offset, self.newline, _USUAL_ROW_BYTES) if piece else offset

    def locate(self, offset: int) -> str:
        return self.text.locate(offset, self.newline)

    def complain(self, offset: int, problem: str) -> str:
        return f"{self.locate(offset)}: {problem}"
