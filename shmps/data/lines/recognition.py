"""Tells the formats of lines from each other and from delimited text."""

import codecs
import re

from shmps.data.files import Text
from shmps.data.lines.layout import Format
from shmps.data.schema import Schema
from shmps.data.settings import DataSettings
from shmps.errors import InputError

_SUFFIXES: dict[str, Format] = {"libsvm": "libsvm", "svm": "libsvm", "svmlight": "libsvm", "vw": "vw"}
_SUFFIXES |= {"ffm": "libffm", "libffm": "libffm"}
_HEAD_BYTES = 1 << 16
_LINES_EXAMINED = 50
_BYTES_EXAMINED = 400  # of a line

_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_LABEL = r"(?:[^\s:|;]+\s+)?(?:(?:qid|cost):\S+\s+)*"  # any word, so that the parser gets to name a wrong label
_SHAPES: dict[Format, str] = {
    "libsvm": rf"{_LABEL}\d+:{_NUMBER}(?:\s|#|$)",
    "libffm": rf"{_LABEL}\d+:\d+:{_NUMBER}(?:\s|#|$)",
    "vw": rf"(?:{_NUMBER}\s+){{0,3}}(?:[^\s|,;]*|'[^\s|]*\s*)\|[^\s|]*\s+[^\s|]",
}


def recognise(texts: list[Text], settings: DataSettings, schema: Schema | None) -> Format | None:
    """The files' format, or None for tables. Files for an earlier run are read as its own were."""
    if schema:
        return schema.lines.format if schema.lines else None
    if settings.format == "csv" or settings.format == "parquet":
        return None
    if settings.format or settings.separator:
        return settings.format
    found = {format: text.name for text in texts if (format := _guess(text, settings))}
    if len(found) > 1:
        raise InputError("the files differ in format: " + ", ".join(f"{name} is {key}" for key, name in found.items()))
    return next(iter(found), None)


def _guess(text: Text, settings: DataSettings) -> Format | None:
    """By the suffix, or else by the first lines if they leave no doubt."""
    suffix = text.name.lower().removesuffix(".gz").rpartition(".")[2]
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    if suffix in ("csv", "tsv", "psv") or text.columns is not None:
        return None
    if settings.no_header and settings.label:  # the user speaks of columns, and `1 | a | b` is a row too
        return None
    head = bytes(text.read(0, _HEAD_BYTES))
    lines = [line.strip() for line in head.removeprefix(codecs.BOM_UTF8).splitlines()[: 20 * _LINES_EXAMINED]]
    # A row of a table can look like one of these, but its header does not, nor is a header a lone number.
    words = [line[:_BYTES_EXAMINED].decode(errors="replace") for line in lines if line and line[:1] != b"#"]
    rows = [line for line in words[:_LINES_EXAMINED] if not re.fullmatch(rf"{_NUMBER}\s*(#.*|\|)?", line)]
    for format, shape in _SHAPES.items():
        fitting = [line for line in rows if re.match(shape, line)]
        if 2 * len(fitting) > len(rows) and _opens(format, rows[0], fitting):
            return format
    return None


def _opens(format: Format, first: str, fitting: list[str]) -> bool:
    """Whether the first line is no header, and any bars are not those of a table."""
    if format != "vw":
        return first == fitting[0] or ":" in first
    has_heads = any(re.match(rf"{_NUMBER}\s|\||'", line) for line in fitting)
    return first == fitting[0] and has_heads and not all(line.endswith("|") for line in fitting)
