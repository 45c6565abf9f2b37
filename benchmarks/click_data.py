"""Seeded rows shaped like Criteo's click log, as tab-separated text and in Vowpal Wabbit's and libsvm's formats.

A line is built as a fixed-width row of bytes in which zero means "nothing here"; the zeros are dropped on writing.
"""

import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent.parent / "data" / "bench"
ROWS = {"train": 5_000_000, "small": 500_000, "test": 500_000}
CHUNK_ROWS = 20_000

CARDINALITIES = (
    *(1500, 600, 10_000_000, 2_000_000, 300, 24, 12_000, 600, 3, 90_000, 5500, 8_000_000, 3000),
    *(27, 15_000, 5_000_000, 10, 5500, 2000, 4, 7_000_000, 18, 15, 280_000, 100, 140_000),
)
BLANK_IDS = {2: 0.03, 3: 0.03, 5: 0.12, 11: 0.03, 15: 0.03, 18: 0.44, 19: 0.44, 21: 0.76, 24: 0.44, 25: 0.44}
COUNT_LOG_MEANS = (0.3, 1.5, 1.9, 1.5, 7.0, 3.4, 1.4, 2.0, 3.5, -0.3, 0.5, -0.8, 1.5)
BLANK_COUNTS = (0.45, 0.0, 0.21, 0.22, 0.03, 0.22, 0.04, 0.0, 0.04, 0.45, 0.04, 0.77, 0.22)
INTERACTIONS = ((0, 5), (1, 13), (4, 16), (8, 22))
COUNT_LIMIT = 100_000
COUNT_BINS = 135
NAMES = ["label", *(f"I{n + 1}" for n in range(len(BLANK_COUNTS))), *(f"C{n + 1}" for n in range(len(CARDINALITIES)))]


@dataclass
class Rows:
    """`counts` and `ranks` hold one array for each column, with -1 for a blank."""

    labels: np.ndarray
    counts: list[np.ndarray]
    ranks: list[np.ndarray]


def zipf_ranks(rng: np.random.Generator, cardinality: int, size: int, exponent: float = 1.05) -> np.ndarray:
    """Ranks from 0, by inverting the continuous power law, which needs no table of `cardinality` entries."""
    power = 1 - exponent
    ranks = (1 + rng.random(size) * ((cardinality + 1) ** power - 1)) ** (1 / power)
    return np.minimum(ranks.astype(np.int32), cardinality) - 1


def scramble(values: np.ndarray, salt: int) -> np.ndarray:
    """A one-to-one hash of 32-bit values."""
    mixed = values.astype(np.uint32) + np.uint32((salt + 1) * 0x9E3779B9 % 2**32)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(multiplier)
    return mixed ^ (mixed >> 16)


def planted_weights(values: np.ndarray, salt: int) -> np.ndarray:
    return scramble(values, 100 + salt).view(np.int32) / 2**31


def draw_rows(rng: np.random.Generator, size: int) -> Rows:
    def with_blanks(values: np.ndarray, share: float) -> np.ndarray:
        return np.where(rng.random(size) < share, -1, values) if share else values

    counts = [
        with_blanks(np.minimum(rng.lognormal(mean, 1.5, size), COUNT_LIMIT - 1).astype(np.int32), share)
        for mean, share in zip(COUNT_LOG_MEANS, BLANK_COUNTS, strict=True)
    ]
    ranks = [with_blanks(zipf_ranks(rng, n, size), BLANK_IDS.get(column, 0)) for column, n in enumerate(CARDINALITIES)]
    logits = np.full(size, -0.95)
    for column, values in enumerate(counts):
        logits += 0.2 * np.sin(np.log(values + 2) + column)
    for column, values in enumerate(ranks):
        logits += 0.4 * planted_weights(values, column)
    for left, right in INTERACTIONS:
        logits += planted_weights(ranks[left], 50 + left) * planted_weights(ranks[right], 50 + right)
    return Rows((rng.logistic(size=size) < logits).astype(np.int32), counts, ranks)


def spell(words: list[str]) -> np.ndarray:
    return np.array(words, "S")[:, None].view(np.uint8)


DECIMAL = spell([*map(str, range(COUNT_LIMIT)), ""])
FOUR_DIGITS = spell([f"{n:04}" for n in range(10_000)])
FOUR_HEX_DIGITS = spell([f"{n:04x}" for n in range(65_536)])


def hex_ids(ranks: np.ndarray, column: int) -> np.ndarray:
    halves = scramble(ranks, column).view(np.uint16)
    return FOUR_HEX_DIGITS.take(halves, axis=0).reshape(-1, 8)


def count_bins(counts: np.ndarray) -> np.ndarray:
    """The usual binning for this log: small counts as they are, the others by their squared logarithm."""
    return np.where(counts < 3, counts, 2 + np.log(np.maximum(counts, 1)) ** 2).astype(np.int32)


def join(*parts: np.ndarray | str, unless_blank: np.ndarray | None = None) -> np.ndarray:
    size = next(len(part) for part in parts if not isinstance(part, str))
    joined = np.hstack([spell([part]).repeat(size, axis=0) if isinstance(part, str) else part for part in parts])
    if unless_blank is not None:
        joined[unless_blank < 0] = 0
    return joined


def tsv_lines(rows: Rows) -> np.ndarray:
    cells = [DECIMAL.take(counts, axis=0) for counts in rows.counts]
    cells += [join(hex_ids(ranks, column), unless_blank=ranks) for column, ranks in enumerate(rows.ranks)]
    return join(spell(["0", "1"])[rows.labels], *(part for cell in cells for part in ("\t", cell)), "\n")


def vw_lines(rows: Rows) -> np.ndarray:
    """One namespace and a one-letter prefix for each column: the least text for Vowpal Wabbit to parse."""
    cells = [DECIMAL.take(count_bins(counts), axis=0)[:, :3] for counts in rows.counts]
    cells += [hex_ids(ranks, column) for column, ranks in enumerate(rows.ranks)]
    columns = zip(string.ascii_letters, cells, rows.counts + rows.ranks, strict=False)
    features = [join(f" {letter}", cell, unless_blank=values) for letter, cell, values in columns]
    return join(spell(["-1 |", "1 |"])[rows.labels], *features, "\n")


def feature_columns(rows: Rows) -> list[tuple[np.ndarray, int]]:
    """Each column's values, and the number of its value 0 among all the features."""
    columns = [count_bins(counts) for counts in rows.counts] + rows.ranks
    return list(zip(columns, np.cumsum([1, *[COUNT_BINS] * len(rows.counts), *CARDINALITIES]), strict=False))


def libsvm_lines(rows: Rows) -> np.ndarray:
    """Each column's values are numbered by frequency, which is the kindest order for the reader's cache."""
    features = []
    for values, start in feature_columns(rows):
        high, low = np.divmod(values + start, 10_000)
        digits = np.hstack([FOUR_DIGITS.take(high, axis=0), FOUR_DIGITS.take(low, axis=0)])
        digits *= (values + start)[:, None] >= 10 ** np.arange(7, -1, -1)
        features.append(join(" ", digits, ":1", unless_blank=values))
    return join(spell(["0", "1"])[rows.labels], *features, "\n")


FORMATS = {"tsv": tsv_lines, "vw": vw_lines, "libsvm": libsvm_lines}


def draw_part(part: str) -> Iterator[Rows]:
    rng = np.random.default_rng(list(ROWS).index(part))
    return (draw_rows(rng, CHUNK_ROWS) for _ in range(ROWS[part] // CHUNK_ROWS))


def numbered_rows(part: str) -> tuple[np.ndarray, np.ndarray]:
    """The same rows in memory: a feature's number for each cell, blanks too, and the labels."""
    numbers, labels = [], []
    for rows in draw_part(part):
        columns = [values + start + place for place, (values, start) in enumerate(feature_columns(rows), 1)]
        numbers.append(np.stack(columns, axis=1, dtype=np.int32))
        labels.append(rows.labels)
    return np.concatenate(numbers), np.concatenate(labels, dtype=np.float32)


def click_file(part: str, suffix: str) -> Path:
    """The path of one of ROWS in one of FORMATS, written on first use. Every format holds the same rows."""
    path = FOLDER / f"clicks-{part}.{suffix}"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(path.name + ".partial")
        with partial.open("wb") as file:
            if suffix == "tsv":
                file.write("\t".join(NAMES).encode() + b"\n")
            for rows in draw_part(part):
                file.write(FORMATS[suffix](rows).tobytes().translate(None, b"\0"))
        partial.rename(path)
    return path


def warm_click_file(part: str, suffix: str) -> Path:
    """The same, read through once, so that no timing includes the disk."""
    path = click_file(part, suffix)
    with path.open("rb") as file:
        while file.read(1 << 20):
            pass
    return path
