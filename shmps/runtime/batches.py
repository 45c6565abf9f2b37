"""Dealing rows to workers, in a way that a resumed job can take up."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmps.errors import InputError
from shmps.tables.apply import boundary

_ADVICE = "give each batches() its own rising number, as in batches(..., call=epoch), and resume again"
_AHEAD = "loop over batches() itself, not over a list of it, or number the calls with call= if no batch was left"


class Dealer:
    """Calls are numbered, and what they had dealt by the cut is skipped.

    A resumed function that leaves the numbers to the dealer must make all its calls again. One that counts its epochs
    in `state` does not, and would lose data. It is known by the `progress` that it makes after a call that was skipped.
    So would one that lists a call's batches first. It is known by its steps, which all come after the last was dealt.
    """

    def __init__(
        self,
        rank: int,
        count: int,
        seed: int,
        saved: dict[str, Any] | None,
        progress: Callable[[], object],
        steps: Callable[[], int],
    ) -> None:
        self._rank, self._count, self._seed, self._calls = rank, count, seed, 0
        self._calls_before: int = saved["calls"] if saved else 0
        self._dealt: dict[int, int] = dict(saved["dealt"]) if saved else {}  # by call, while it has more to deal
        self._progress, self._steps = progress, steps
        self._read_ahead: bool = saved.get("read_ahead", False) if saved else False
        self._steps_if_read_ahead = range(0)  # at which some of the latest call's batches would still be unused
        self._progress_at_skip: object = None

    @property
    def next_call(self) -> int:
        return self._calls

    def position(self) -> dict[str, Any]:
        self._check_replay()
        position = {"calls": max(self._calls, self._calls_before), "dealt": dict(self._dealt)}
        return position | ({"read_ahead": True} if self._steps() in self._steps_if_read_ahead else {})

    def check_finished(self) -> None:
        self._check_replay()
        if self._progress_at_skip is not None and self._calls < self._calls_before:
            raise self._refusal(f"the resumed function called batches() less often than before: {_ADVICE}")

    def _check_replay(self) -> None:
        if self._progress_at_skip is not None and self._progress_at_skip != self._progress():
            raise self._refusal(f"cannot tell which call of batches() the resumed function is at: {_ADVICE}")

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"worker {self._rank}: {reason}")

    def batches(
        self, rows: int, size: int, epochs: int, shuffle: bool, call: int | None
    ) -> Iterator[NDArray[np.int64]]:
        number = self._calls if call is None else call
        limits = (("rows", rows, 0), ("size", size, 1), ("epochs", epochs, 0), ("call", number, self._calls))
        for name, value, least in limits:
            if not hasattr(value, "__index__") or operator.index(value) < least:
                raise self._refusal(f"batches needs {name} as a whole number from {least}, not {value!r}")
        self._check_replay()
        number, self._calls = int(number), int(number) + 1
        if number >= self._calls_before:
            self._dealt[number] = 0
        skipped, self._steps_if_read_ahead = number not in self._dealt, range(0)
        if self._read_ahead and call is None and self._calls == self._calls_before:
            raise self._refusal(f"cannot resume: all batches were taken before the steps that used them; {_AHEAD}")
        self._progress_at_skip = self._progress() if skipped and call is None else None
        return iter(()) if skipped else self._deal(number, int(rows), int(size), int(epochs), shuffle)

    def _deal(self, call: int, rows: int, size: int, epochs: int, shuffle: bool) -> Iterator[NDArray[np.int64]]:
        per_epoch, order = -(-rows // size), np.arange(0)
        steps_before = self._steps()
        try:
            for dealt in range(self._dealt[call], per_epoch * epochs):
                epoch, batch = divmod(dealt, per_epoch)
                if shuffle and not (batch and len(order)):
                    order = np.random.default_rng([self._seed, call, epoch]).permutation(rows)
                start, length = batch * size, min(size, rows - batch * size)
                first, end = (start + boundary(length, self._count, self._rank + edge) for edge in (0, 1))
                self._dealt[call] = dealt + 1
                yield order[first:end] if shuffle else np.arange(first, end)
            if self._steps() == steps_before and call >= self._calls_before:
                # One step may follow any pass over the data, as in full-batch descent.
                self._steps_if_read_ahead = range(steps_before + 2, steps_before + per_epoch * epochs)
        finally:
            del self._dealt[call]
