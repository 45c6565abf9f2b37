"""What the cells of the label column mean."""

import math
import re

_POSITIVE = {"1", "yes", "y", "true", "t", "positive", "pos"}
_NEGATIVE = {"0", "-1", "no", "n", "false", "f", "negative", "neg"}
_MISSING = {"", "na", "n/a", "nan", "null", "?"}
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-\d+)?")
_MOST_CHARACTERS_SHOWN = 40


def normalize(label: str) -> str:
    """One spelling for `Yes`, `yes.` and ` YES`, and for `1`, `+1` and `1.0`. A missing label is empty."""
    word = label.strip().casefold().removesuffix(".")
    try:
        number = float(word.replace(",", "."))
    except ValueError:
        number = math.nan
    if math.isfinite(number):
        return str(int(number)) if number.is_integer() else repr(number)
    return "" if word in _MISSING else word


def is_number(word: str) -> bool:
    """Of a normalized label."""
    return _NUMBER.fullmatch(word) is not None


def is_conventional(word: str) -> bool:
    return word in _POSITIVE or word in _NEGATIVE


def class_of(label: str, classes: tuple[str, ...]) -> int | None:
    """0 or 1, or None for a stranger. `true` may stand for 1 and `no` for 0, as they do from one export to the next."""
    word, words = normalize(label), [normalize(name) for name in classes]
    if word in words:
        return words.index(word)
    for family, other in ((_POSITIVE, _NEGATIVE), (_NEGATIVE, _POSITIVE)):
        for number in (0, 1):
            if word in family and words[number] in family and words[1 - number] in other:
                return None if is_number(word) and is_number(words[number]) else number
    return None


def choose_positive(counts: dict[str, int]) -> str:
    """Of two normalized labels: the one that convention says, else the larger number, else the rarer word."""
    if all(map(is_number, counts)):
        return max(counts, key=float)
    return max(counts, key=lambda word: (word in _POSITIVE, word not in _NEGATIVE, -counts[word], word))


def show(label: str) -> str:
    return repr(label if len(label) <= _MOST_CHARACTERS_SHOWN else label[:_MOST_CHARACTERS_SHOWN] + "...")
