"""One round's updates: running the clients, and adding their rows up in the clients' order."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmps.federated.averaging import Mean
from shmps.federated.client import EVALUATION, Report
from shmps.federated.schedule import Arrival
from shmps.runtime.pool.faults import Fault
from shmps.runtime.pool.pool import Finished

if TYPE_CHECKING:
    from shmps.runtime.pool.coordinator_main import Coordinator

_NOTHING = Report()
_WORTH_WAKING = 3e-4  # seconds


class Accepted(NamedTuple):
    arrival: Arrival
    slot: int
    examples: float
    report: Report


class Gathering:
    """With a `mean`, a row is added and its slot freed as soon as those before it are in. Without, slots are kept."""

    def __init__(self, coordinator: "Coordinator", size: int, mean: Mean | None, states: Mapping[int, bytes]) -> None:
        self._pool, self._faults, self._mean, self._states = coordinator.pool, coordinator.faults, mean, states
        self.rows = self._pool.slots.buffers(np.float32, size)
        self._first_row, self._stride = self.rows.ctypes.data, self.rows.strides[0]
        self.accepted: list[Accepted] = []
        self.lost = Counter[str]()
        self.evaluation: Mapping[str, float] = {}
        self._evaluating: list[int] = []  # its slot

    def begin(self, version: int) -> None:
        self._round = version + 1
        self._pool.slots.common(np.int64, 1)[0] = version
        if self._mean:
            self._mean.clear()
        else:
            self._pool.release(each.slot for each in self.accepted)
        self.accepted = []
        self.lost.clear()

    def start_evaluation(self) -> None:
        """Of the model that this round starts from, beside the clients."""
        self.evaluation, self._evaluating = {}, self._pool.hand_out([EVALUATION], self._round - 1, timed=False)

    def await_evaluation(self) -> None:
        while self._evaluating:
            self._collect({}, 1)

    def run(self, arrivals: list[Arrival]) -> None:
        pool, waiting, out = self._pool, deque(sorted(arrivals, key=lambda each: each.client)), deque[Arrival]()
        ended: dict[int, Finished] = {}
        while waiting or out:
            if batch := [waiting.popleft() for _ in range(min(len(waiting), len(pool.free)))]:
                clients = [each.client for each in batch]
                notes = map(self._states.get, clients) if self._states else ()
                pool.hand_out(clients, [each.version for each in batch], notes)
                out += batch
            running = len(out) - len(ended)
            # Most rows are added while the last clients still run, unless those are too quick to be worth a waking.
            wanted = running // 2 if waiting else running - pool.workers * (pool.task_seconds > _WORTH_WAKING)
            self._collect(ended, wanted if wanted > 0 else running)
            self._take_in_order(out, ended)

    def _collect(self, ended: dict[int, Finished], count: int) -> None:
        for finished in self._pool.wait(count):
            if finished.key != EVALUATION:
                ended[finished.key] = finished
                continue
            self._pool.release(self._evaluating)
            self._evaluating, self.evaluation = [], (finished.note or _NOTHING).metrics
            if finished.fault:
                self._faults.add(f"the evaluation after round {self._round - 1}", "failed", finished.fault)

    def _take_in_order(self, out: deque[Arrival], ended: dict[int, Finished]) -> None:
        first = len(self.accepted)
        while out and out[0].client in ended:
            arrival = out.popleft()
            slot, client, examples, note, fault = ended.pop(arrival.client)
            if not (fault or (note and note.refusal)):
                self.accepted.append(Accepted(arrival, slot, examples, note or _NOTHING))
                continue
            self._pool.free.append(slot)
            self.lost["dropouts" if fault else "refused"] += 1
            subject = f"client {client} in round {self._round}"
            self._faults.add(
                subject,
                "dropped out" if fault else "is refused",
                fault or Fault(note.refusal, place=f"{client} {note.refusal}"),
            )
        if self._mean and (new := self.accepted[first:]):
            self._mean.add(
                [self._first_row + self._stride * each.slot for each in new], [each.examples for each in new]
            )
            self._pool.release(each.slot for each in new)

    def metrics(self) -> dict[str, Any]:
        """Each is weighted by the examples of the clients that reported it."""
        sums, weights = dict[str, float](), dict[str, float]()
        for _, _, examples, report in self.accepted:
            for name, value in report.metrics.items() if examples else ():
                sums[name], weights[name] = sums.get(name, 0) + examples * value, weights.get(name, 0) + examples
        return {name: total / weights[name] for name, total in sums.items()}
