"""From a sample of the labels to what is predicted: two classes, more classes, or a number."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmps.data.labels import choose_positive, class_of, is_conventional, is_number, normalize, show
from shmps.data.schema import Label
from shmps.data.settings import DataSettings
from shmps.errors import InputError

MAX_CLASSES = 10_000
_STRAY_SHARE = 0.01  # beside yes and no, labels this rare are more likely mistakes than classes

Floats = NDArray[np.float64]


class Spelling(NamedTuple):
    """One way that a label is written, and the file and line where it was first seen."""

    text: str
    locate: Callable[[], str]


class LabelSample(NamedTuple):
    keys: NDArray[np.uint64]  # (rows,) equal for equal spellings
    amounts: Floats  # (rows,) NaN where the label is no number
    spellings: dict[int, Spelling]  # by key; it may stop after the first 50
    scan: Callable[[], Iterator[dict[int, Spelling]]]  # reads all the files, giving every spelling so far as it goes


def infer_label(name: str, sample: LabelSample, settings: DataSettings) -> tuple[Label, Floats]:
    """The label, and a standardized number for each row of the sample."""
    return _Inference(name, sample, settings).infer()


class _Inference:
    def __init__(self, name: str, sample: LabelSample, settings: DataSettings) -> None:
        self.name, self.sample, self.settings = name, sample, settings
        self.words: dict[str, Spelling] = {}
        self.word_of_key: dict[int, str] = {}
        self.learn(sample.spellings)

    def infer(self) -> tuple[Label, Floats]:
        task, positive = self.settings.task, self.settings.positive
        if positive is not None and task not in (None, "binary"):
            raise InputError(f"positive names one of two classes, so it cannot be set for {task}")
        if len(self.words) < 2:
            self.find_second_label()
        if task == "regression" or (task is None and positive is None and self.looks_like_amounts()):
            return self.regression()
        if task == "binary" or positive is not None or (task is None and any(map(is_number, self.words))):
            open_ended = False  # reading all of a click log to see whether 0 and 1 are all would double the job
        else:
            open_ended = True
            self.find_all_labels()
        counts = self.count()
        pair, strangers = _two_classes(counts)
        if task == "multiclass" or (task is None and positive is None and _are_classes(counts, pair, strangers)):
            if not open_ended:
                self.find_all_labels()
            return self.multiclass()
        if strangers and not self.settings.skip_bad_rows:
            third = self.words[strangers[0]]
            problem = f"the label {show(third.text)} is a third class, beside {show(pair[0])} and {show(pair[1])}"
            raise InputError(f"{third.locate()}: {problem}; if it is meant to be, set task to multiclass")
        return self.binary({word: counts[word] for word in pair})

    def learn(self, spellings: dict[int, Spelling]) -> None:
        if len(spellings) == len(self.word_of_key):
            return
        for key in [key for key in spellings if key not in self.word_of_key]:
            word = self.word_of_key[key] = normalize(spellings[key].text)
            if word:
                self.words.setdefault(word, spellings[key])
            elif not self.settings.skip_bad_rows:
                raise InputError(f"{spellings[key].locate()}: the label {self.name!r} is missing")

    def find_second_label(self) -> None:
        """A sample can miss a rare class, so only the whole data can show that there is none."""
        for spellings in self.sample.scan():
            self.learn(spellings)
            amounts = all(map(is_number, self.words)) and not all(map(is_conventional, self.words))  # sales, mostly 0
            if len(self.words) > 1 + amounts:
                return
        if len(self.words) < 2:
            only = show(min(self.words, default=""))
            raise InputError(f"the label {self.name!r} has only one value, {only}: there is nothing to learn")

    def find_all_labels(self) -> None:
        for spellings in self.sample.scan():
            self.learn(spellings)
            if len(self.words) > MAX_CLASSES:
                raise InputError(f"the label {self.name!r} has more than {MAX_CLASSES:,} classes, which is the limit")

    def looks_like_amounts(self) -> bool:
        numeric = np.isfinite(self.sample.amounts)
        distinct = max(len(np.unique(self.sample.amounts[numeric])), sum(map(is_number, self.words)))
        missing = [key for key, word in self.word_of_key.items() if not word]
        present = len(numeric) - np.isin(self.sample.keys, np.array(missing, np.uint64)).sum()
        return bool(len(self.words) != 2 and 2 * numeric.sum() >= present and distinct > 2)

    def count(self) -> Counter[str]:
        counts = Counter(dict.fromkeys(self.words, 0))
        for key, count in zip(*np.unique(self.sample.keys, return_counts=True), strict=True):
            if word := self.word_of_key.get(int(key)):
                counts[word] += int(count)
        return counts

    def by_row(self, number_of: Callable[[str], float]) -> Floats:
        keys, rows = np.unique(self.sample.keys, return_inverse=True)
        return np.array([number_of(self.word_of_key.get(key, "")) for key in keys.tolist()], np.float64)[rows]

    def regression(self) -> tuple[Label, Floats]:
        numeric = np.isfinite(self.sample.amounts)
        amounts = self.sample.amounts[numeric] if numeric.any() else np.zeros(1)  # the encoder names rows with words
        size = float(np.abs(amounts).max()) or 1.0  # squares must not overflow
        mean, scale = float((amounts / size).mean()) * size, float((amounts / size).std()) * size or 1.0
        targets = np.nan_to_num((self.sample.amounts - mean) / scale)
        return Label(self.name, "regression", mean, scale, sorted=_is_sorted(targets)), targets

    def binary(self, counts: dict[str, int]) -> tuple[Label, Floats]:
        first, positive = choose_positive(counts), self.settings.positive
        classes = tuple(self.words[word].text.strip() for word in sorted(counts, key=lambda word: word == first))
        if positive is not None:
            if (number := class_of(positive, classes)) is None:
                found = " and ".join(map(show, classes))
                raise InputError(f"positive is {positive!r}, but the labels are {found}")
            classes = (classes[1 - number], classes[number])
        targets = self.by_row(lambda word: class_of(word, classes) == 1)
        mean = (float(targets.sum()) + 0.5) / (len(targets) + 1)
        scale = (mean * (1 - mean)) ** 0.5
        return Label(self.name, "binary", mean, scale, classes, _is_sorted(targets)), (targets - mean) / scale

    def multiclass(self) -> tuple[Label, Floats]:
        """Columns are judged against one arbitrary number for each class."""
        counts = self.count()
        words = sorted(counts, key=lambda word: (0, float(word), "") if is_number(word) else (1, 0, word))
        classes = tuple(word if word.isdecimal() else self.words[word].text.strip() for word in words)
        total = counts.total() + len(words) / 2
        shares = tuple((counts[word] + 0.5) / total for word in words)
        numbers = dict(zip(words, np.random.default_rng(0).permutation(len(words)).tolist(), strict=True))
        targets = self.by_row(lambda word: numbers.get(word, 0))
        targets = (targets - targets.mean()) / (targets.std() or 1.0)
        return Label(self.name, "multiclass", 0.0, 1.0, classes, _is_sorted(targets), shares), targets


def _two_classes(counts: Counter[str]) -> tuple[tuple[str, ...], list[str]]:
    """The two commonest labels, and the others that are no synonyms of them."""
    first, *others = sorted(counts, key=lambda word: (not is_conventional(word), -counts[word]))
    opposite = "0" if class_of(first, ("0", "1")) else "1"
    pair = (first, next((word for word in others if class_of(word, (first, opposite)) != 0), others[0]))
    return pair, [word for word in others if class_of(word, pair) is None]


def _are_classes(counts: Counter[str], pair: tuple[str, ...], strangers: list[str]) -> bool:
    if not all(map(is_conventional, pair)):
        return bool(strangers)
    return sum(counts[word] for word in strangers) > max(_STRAY_SHARE * counts.total(), 1)


def _is_sorted(targets: Floats) -> bool:
    """Whether neighbouring rows have much the same label."""
    return len(targets) > 1 and bool(np.square(np.diff(targets)).mean() <= targets.var())
