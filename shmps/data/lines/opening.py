"""From files of lines to their pieces, and from a sample of those to a schema."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain

import msgspec
import numpy as np

from shmps.data.files import Text
from shmps.data.lines.layout import Format, Layout
from shmps.data.lines.lines import UNNAMED, Lines
from shmps.data.lines.parser import IGNORED, parse_lines
from shmps.data.lines.scaling import infer_scales, scale_values
from shmps.data.lines.table import LineTable
from shmps.data.schema import VERSION, Column, Schema
from shmps.data.settings import DataSettings
from shmps.data.skipped import Skipped
from shmps.data.targets import MAX_CLASSES, LabelSample, Spelling, infer_label
from shmps.errors import InputError
from shmps.kernels import build

KERNELS = (parse_lines, scale_values)

_FEWEST_PIECES, _MOST_PIECE_BYTES = 256, 1 << 18
_SAMPLE_BYTES, _FEWEST_SAMPLED_PIECES = 6 << 20, 32
_NAMING_BYTES = 1 << 18  # of the sample, searched for the names of namespaces and fields
_MOST_FIELDS = 1000
_FIRST_SPELLINGS = 50
_FOR_TABLES = ("categorical", "numeric", "separator", "decimal", "weight", "cross", "multi_valued", "date_order")

Pieces = list[tuple[LineTable, int]]


def examine(
    texts: list[Text], format: Format, settings: DataSettings, schema: Schema | None, labels: bool
) -> tuple[list[LineTable], Schema]:
    build(KERNELS)
    most_piece_bytes = min(sum(text.size for text in texts) // _FEWEST_PIECES, _MOST_PIECE_BYTES)
    tables = [LineTable.divide(text, most_piece_bytes) for text in texts]
    if labels and not any(table.rows for table in tables):
        raise InputError(f"{texts[0].name} has no rows")
    return tables, schema or _infer_schema(tables, format, settings)


def _infer_schema(tables: list[LineTable], format: Format, settings: DataSettings) -> Schema:
    file = tables[0].text.name
    for field in msgspec.structs.fields(settings):
        if field.name in _FOR_TABLES and getattr(settings, field.name) != field.default:
            raise InputError(f"{field.name} is for tables with columns, and {file} is in the format {format}")
    pieces = [(table, piece) for table in tables for piece in range(table.pieces)]
    wanted = max(len(pieces) * _SAMPLE_BYTES // sum(table.text.size for table in tables), _FEWEST_SAMPLED_PIECES)
    chosen = [pieces[at] for at in np.linspace(0, len(pieces) - 1, min(wanted, len(pieces))).round().astype(int)]
    names = _find_fields(chosen, format)
    if unknown := set(settings.ignore) - set(names):
        raise InputError(f"{file} has no field or namespace {min(unknown)!r}; it has {', '.join(names[:20])}")
    kept = [name for name in names if name not in settings.ignore][:_MOST_FIELDS]
    if not kept:
        raise InputError(f"{file} has nothing to learn from besides what is ignored")
    fields = {name: field for field, name in enumerate(kept)} | dict.fromkeys(settings.ignore, IGNORED)
    sampler = _Sampler(Lines(format, fields, len(kept) - 1), settings.skip_bad_rows)
    keys, values, positions, amounts, weights = sampler.draw(chosen, pieces)
    if not len(amounts):
        hint = "; a word that touches the first | is a tag" * (format == "vw")
        raise InputError(f"{file} has no row with a label{hint}")
    sample = LabelSample(amounts.view(np.uint64), amounts, sampler.spellings, partial(sampler.scan, pieces))
    label, _ = infer_label(settings.label or "label", sample, settings)
    means = (np.bincount(positions, minlength=len(kept)) / len(amounts)).tolist()
    columns = tuple(Column(name, "list", typical=mean) for name, mean in zip(kept, means, strict=True))
    layout = Layout(format, round(sum(means)), infer_scales(keys, values, len(amounts)))
    weight = "weight" if (weights != 1).any() else ""
    return Schema(VERSION, label, columns, settings.ignore, settings, lines=layout, weight=weight)


def _find_fields(pieces: Pieces, format: Format) -> list[str]:
    """The names of the namespaces or fields, of which the commonest come first where there are too many."""
    if format == "libsvm":
        return [UNNAMED]
    pattern = re.compile(rb"\|([^ \t\r\n:|]*)(?=[ \t\r\n:|])" if format == "vw" else rb"(?<!\S)(\d{1,19}):\d+:")
    reach = max(_NAMING_BYTES // len(pieces), 1 << 12)
    counts = Counter(chain(*(pattern.findall(table.text.read(table.cut(at), reach)) for table, at in pieces)))
    found = [name for name, _ in counts.most_common()]
    if format == "libffm":
        return [str(number) for number in sorted({int(name) for name in found[:_MOST_FIELDS]} or [0])]
    names = [name.decode(errors="replace") for name in found[:_MOST_FIELDS]]
    return sorted({f"|{name}" if name == UNNAMED else name or UNNAMED for name in names} or [UNNAMED])


class _Sampler:
    def __init__(self, lines: Lines, may_skip: bool) -> None:
        self._lines, self._may_skip = lines, may_skip
        self.spellings: dict[int, Spelling] = {}

    def draw(self, chosen: Pieces, others: Pieces) -> list[np.ndarray]:
        """Ids, values, fields, labels and weights. `others` serve if `chosen` has no labels."""
        parts, rows = [], 0
        for number, (table, piece) in enumerate(chain(chosen, others)):
            if rows and number >= len(chosen):
                break
            lines = self._read(table, piece, _FIRST_SPELLINGS)
            parts.append(
                [array.copy() for array in (lines.keys, lines.values, lines.fields, lines.labels, lines.weights)]
            )
            rows += len(lines.labels)
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    def scan(self, pieces: Pieces) -> Iterator[dict[int, Spelling]]:
        for table, piece in pieces:
            self._read(table, piece, MAX_CLASSES + 1)
            yield self.spellings

    def _read(self, table: LineTable, piece: int, most_spellings: int) -> Lines:
        lines = self._lines
        lines.load(table, piece, 1, Skipped(), self._may_skip, labels=True)
        if len(self.spellings) < most_spellings:
            keys, rows = np.unique(lines.labels.view(np.uint64), return_index=True)
            for key, row in zip(keys.tolist(), rows.tolist(), strict=True):
                if key not in self.spellings:
                    self.spellings[key] = Spelling(lines.label(row), partial(table.locate, lines.offset(row)))
        return lines
