"""Labels to the positions of their classes."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shmps.data.labels import class_of, is_number, normalize, show
from shmps.data.schema import Label

_FEW = 6  # spellings: up to here, comparing with each beats a search


class ClassReader:
    """Each spelling of a label is looked at once, and known by its key from then on."""

    def __init__(self, label: Label) -> None:
        self._label = label
        self._positions = {normalize(name): position for position, name in enumerate(label.classes)}
        self._keys, self._found = np.empty(0, np.uint64), np.empty(0, np.int16)

    def read(self, keys: NDArray[np.uint64], text_of: Callable[[int], str]) -> NDArray[np.int16]:
        """The class of each row, or -1. `text_of` gives a row's label as it is written."""
        found = self._recall(keys)
        if not found.all():
            unknown = np.flatnonzero(found == 0)
            new, firsts, which = np.unique(keys[unknown], return_index=True, return_inverse=True)
            meanings = np.array([self._look_up(text_of(row)) + 1 for row in unknown[firsts].tolist()], np.int16)
            found[unknown] = meanings[which]
            all_keys = np.append(self._keys, new[meanings > 0])
            order = all_keys.argsort()
            self._keys, self._found = all_keys[order], np.append(self._found, meanings[meanings > 0])[order]
        return found - np.int16(1)

    def _recall(self, keys: NDArray[np.uint64]) -> NDArray[np.int16]:
        """1 + the class, or 0."""
        if len(self._keys) > _FEW:
            places = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
            return self._found[places] * (self._keys[places] == keys)  # type: ignore[no-any-return]
        found = np.zeros(len(keys), np.int16)
        for key, meaning in zip(self._keys, self._found, strict=True):
            found += (keys == key) * meaning
        return found

    def _look_up(self, text: str) -> int:
        if self._label.task == "multiclass":
            return self._positions.get(normalize(text), -1)
        found = class_of(text, self._label.classes)
        return -1 if found is None else found


def explain_label(text: str, label: Label) -> str:
    """What is wrong with a label that could not be read."""
    if not normalize(text):
        return f"the label {label.name!r} is missing"
    if label.task == "regression":
        return f"the label {show(text)} is not a number"
    if label.task == "multiclass":
        return f"the label {show(text)} is none of the {len(label.classes):,} classes that the model has"
    advice = "; for more, train with task regression or multiclass" if is_number(normalize(text)) else ""
    return f"the label {show(text)} is neither {show(label.classes[0])} nor {show(label.classes[1])}{advice}"
