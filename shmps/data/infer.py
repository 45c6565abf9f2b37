"""From a sample of the training files to their schema."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from shmps.data.columns import infer_columns
from shmps.data.dialect import find_name
from shmps.data.encoder import find_column
from shmps.data.labels import choose_positive, class_of, is_conventional, is_number, normalize, show
from shmps.data.pieces import Table
from shmps.data.sample import Sample, Spelling, draw_sample, scan_labels
from shmps.data.schema import VERSION, Label, Schema
from shmps.data.settings import DataSettings
from shmps.errors import InputError

LABEL_NAMES = ("label", "target", "y")


def infer_schema(tables: list[Table], settings: DataSettings) -> Schema:
    names, file = tables[0].dialect.names, tables[0].text.name

    def resolve(wanted: tuple[str, ...]) -> set[str]:
        return {names[find_column(name, names, file)] for name in wanted}

    name = _label_name(names, file, settings)
    left_out = tables[0].text.left_out
    ignored = resolve(tuple(other for other in settings.ignore if other not in left_out))
    ignored.add("")  # an unnamed column is a saved index or a trailing separator
    categorical, numeric = resolve(settings.categorical), resolve(settings.numeric)
    if name in ignored:
        raise InputError(f"the label {name!r} cannot be ignored")
    if both := categorical & numeric:
        raise InputError(f"the column {min(both)!r} cannot be both categorical and numeric")
    features = [other for other in names if other != name and other not in ignored]
    if not features:
        raise InputError(f"{file} has no column to learn from besides the label {name!r}")
    sample = draw_sample(tables, features, name)
    rows = sum(table.rows for table in tables)
    label, targets = _infer_label(name, sample, tables, settings)
    columns = infer_columns(features, sample, targets, rows, label.task, categorical, numeric)
    thousands = tables[0].dialect.thousands if tables[0].dialect.separator != "," else ""
    return Schema(
        VERSION, label, columns, (*(other for other in names if other in ignored), *left_out), settings, thousands
    )


def _label_name(names: tuple[str, ...], file: str, settings: DataSettings) -> str:
    if settings.label is not None:
        if settings.label in ("0", "1") and settings.label in names and not _are_numbered(names):
            raise InputError(f"the first row of {file} looks like data, not names: set no_header")
        return names[find_column(settings.label, names, file)]
    for usual in LABEL_NAMES:
        if (position := find_name(usual, names)) is not None:
            return names[position]
    raise InputError(f"set label to the column of {file} to predict: one of {', '.join(map(show, names[:20]))}")


def _are_numbered(names: tuple[str, ...]) -> bool:
    numbers = [int(name) for name in names if name.isdecimal()]
    return len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _infer_label(
    name: str, sample: Sample, tables: list[Table], settings: DataSettings
) -> tuple[Label, NDArray[np.float64]]:
    """The label, and its standardized values in the sample."""
    words = _words(name, sample.spellings)
    if len(words) < 2:
        words = _find_second_label(name, tables)
    numeric = np.isfinite(sample.amounts)
    amounts_seen = max(len(np.unique(sample.amounts[numeric])), sum(map(is_number, words)))
    classes = len(words) == 2 or 2 * numeric.sum() < len(numeric) or amounts_seen <= 2
    if settings.task == "binary" or (settings.task is None and (classes or settings.positive is not None)):
        return _binary_label(name, sample, words, settings.positive)
    if settings.positive is not None:
        raise InputError("positive names a class, so it cannot be set for regression")
    amounts = sample.amounts[numeric] if numeric.any() else np.zeros(1)  # the encoder names the rows with words
    size = float(np.abs(amounts).max()) or 1.0  # squares must not overflow
    mean, scale = float((amounts / size).mean()) * size, float((amounts / size).std()) * size or 1.0
    targets = np.nan_to_num((sample.amounts - mean) / scale)
    return Label(name, "regression", mean, scale, sorted=_is_sorted(targets)), targets


def _words(name: str, spellings: dict[int, Spelling]) -> dict[str, Spelling]:
    words: dict[str, Spelling] = {}
    for spelling in spellings.values():
        words.setdefault(normalize(spelling.text), spelling)
    if "" in words:
        raise InputError(f"{words[''].locate()}: the label {name!r} is missing")
    return words


def _find_second_label(name: str, tables: list[Table]) -> dict[str, Spelling]:
    """A sample can miss a rare class, so only the whole data can show that there is none."""
    words: dict[str, Spelling] = {}
    for spellings in scan_labels(tables, name):
        words = _words(name, spellings)
        amounts = all(map(is_number, words)) and not all(map(is_conventional, words))  # such as sales, mostly 0
        if len(words) > 1 + amounts:
            return words
    if len(words) > 1:
        return words
    raise InputError(
        f"the label {name!r} has only one value, {show(min(words, default=''))}: there is nothing to learn"
    )


def _binary_label(
    name: str, sample: Sample, words: dict[str, Spelling], positive: str | None
) -> tuple[Label, NDArray[np.float64]]:
    keys = {key: normalize(spelling.text) for key, spelling in sample.spellings.items()}
    counts = Counter(dict.fromkeys(words, 0))
    for key, count in zip(*np.unique(sample.labels, return_counts=True), strict=True):
        if key in keys and keys[key] in counts:
            counts[keys[key]] += int(count)
    pair = _two_classes(counts, words)
    first = choose_positive({word: counts[word] for word in pair})
    classes = tuple(words[word].text.strip() for word in sorted(pair, key=lambda word: word == first))
    if positive is not None:
        if (number := class_of(positive, classes)) is None:
            raise InputError(f"positive is {positive!r}, but the labels are {show(classes[0])} and {show(classes[1])}")
        classes = (classes[1 - number], classes[number])
    positives = [key for key, word in keys.items() if class_of(word, classes) == 1]
    targets = np.isin(sample.labels, np.array(positives, np.uint64)).astype(np.float64)
    mean = (float(targets.sum()) + 0.5) / (len(targets) + 1)
    scale = (mean * (1 - mean)) ** 0.5
    return Label(name, "binary", mean, scale, classes, _is_sorted(targets)), (targets - mean) / scale


def _two_classes(counts: Counter[str], words: dict[str, Spelling]) -> tuple[str, ...]:
    """The two commonest labels, given that any others are synonyms of them."""
    first, *others = sorted(counts, key=lambda word: (not is_conventional(word), -counts[word]))
    opposite = "0" if class_of(first, ("0", "1")) else "1"
    pair = (first, next((word for word in others if class_of(word, (first, opposite)) != 0), others[0]))
    for word in others:
        if class_of(word, pair) is None:
            problem = f"the label {show(words[word].text)} is a third class, beside {show(pair[0])} and {show(pair[1])}"
            raise InputError(f"{words[word].locate()}: {problem}; only two classes or numbers can be predicted")
    return pair


def _is_sorted(targets: NDArray[np.float64]) -> bool:
    """Whether neighbouring rows have much the same label."""
    return len(targets) > 1 and bool(np.square(np.diff(targets)).mean() <= targets.var())
