"""A model as users have it (a dict, a list or one array), as tables, and as one flat row of float32."""

import itertools
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from shmps.errors import InputError
from shmps.tables.specs import MOST_EXACT_INTEGER

ALONE = "weights"  # the table of a model that is one array


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    span: slice  # of the row
    counter: Any  # the dtype of integers; None for floats
    averaged: bool  # it never goes through the optimizer


def _as_array(name: str, value: Any) -> Any:
    try:
        array = (
            value if type(value) is np.ndarray else np.asarray(value.detach() if hasattr(value, "detach") else value)
        )
        if array.dtype.kind in "biuf":
            return array
    except (TypeError, ValueError):
        pass
    raise InputError(f"tensor {name!r} must be an array of real numbers, not {type(value).__name__}")


class Model:
    def __init__(self, weights: Any, averaged: Iterable[str]) -> None:
        """`averaged` has names or patterns. Integer tensors need not be among them."""
        listed = isinstance(weights, list | tuple) and not (weights and all(map(np.isscalar, weights)))
        self._kind = dict if isinstance(weights, Mapping) else list if listed else None
        arrays = {name: _as_array(name, value) for name, value in self._by_name(weights).items()}
        if not sum(array.size for array in arrays.values()):
            raise InputError("the model is empty")
        for name in arrays.keys() - {name for name in arrays if isinstance(name, str) and name}:
            raise InputError(f"a tensor's name must be text, not {name!r}")
        patterns = [averaged] if isinstance(averaged, str) else list(map(str, averaged))
        matched = [{name for name in arrays if name == each or fnmatchcase(name, each)} for each in patterns]
        if not all(matched):
            raise InputError(f"averaged has {patterns[matched.index(set())]!r}, which matches no tensor")
        edges, self.tensors = [0, *itertools.accumulate(array.size for array in arrays.values())], list[Tensor]()
        for (name, array), span in zip(arrays.items(), itertools.pairwise(edges), strict=True):
            counter = None if array.dtype.kind == "f" else array.dtype
            plain = counter is not None or any(name in each for each in matched)
            self.tensors.append(Tensor(name, array.shape, slice(*span), counter, plain))
        self.size, self._names = edges[-1], set(arrays)

    def _by_name(self, weights: Any) -> Mapping[str, Any]:
        if self._kind is None:
            return {ALONE: weights}
        if not isinstance(weights, Mapping if self._kind is dict else list | tuple):
            raise InputError(f"the weights must be a {self._kind.__name__}, not {type(weights).__name__}")
        return weights if isinstance(weights, Mapping) else {str(number): each for number, each in enumerate(weights)}

    def views(self, row: Any) -> dict[str, Any]:
        return {tensor.name: row[tensor.span].reshape(tensor.shape) for tensor in self.tensors}

    def shaped(self, arrays: Mapping[str, Any], copy: bool) -> Any:
        """In the form that the user gave, with integers as integers."""
        values = [
            arrays[name].astype(np.float32, copy=copy) if counter is None else np.array(np.rint(arrays[name]), counter)
            for name, _, _, counter, _ in self.tensors
        ]
        if self._kind is dict:
            return {tensor.name: value for tensor, value in zip(self.tensors, values, strict=True)}
        return values if self._kind else values[0]

    def write(self, weights: Any, row: Any) -> None:
        """Refuses what is not a sound model of this form, and may then have changed the row."""
        arrays = self._by_name(weights)
        if arrays.keys() != self._names:
            missing = sorted(self._names - arrays.keys())
            found = f"{missing[0]!r} is missing" if missing else f"{(arrays.keys() - self._names).pop()!r} is unknown"
            raise InputError(f"tensor {found}")
        with np.errstate(all="ignore"):
            for name, shape, span, counter, _ in self.tensors:
                if (array := _as_array(name, arrays[name])).shape != shape:
                    raise InputError(f"tensor {name!r} must have shape {shape}, not {array.shape}")
                if counter is not None and array.size and max(array.max(), -float(array.min())) > MOST_EXACT_INTEGER:
                    raise InputError(f"tensor {name!r} holds an integer beyond {MOST_EXACT_INTEGER:,}")
                row[span].reshape(shape)[...] = array
            if not row.dot(row) < np.inf:  # one quick pass, which also keeps the optimizers' squares finite
                peaks = {
                    name: np.nan_to_num(abs(view).max(initial=0), nan=np.inf) for name, view in self.views(row).items()
                }
                raise InputError(f"tensor {max(peaks, key=peaks.__getitem__)!r} holds NaN, infinity or huge values")

    def row_of(self, weights: Any) -> Any:
        self.write(weights, row := np.empty(self.size, np.float32))
        return row
