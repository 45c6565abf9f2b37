"""The scheduler's loop: one round after another, each ending in a numbered snapshot."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmps.errors import InputError
from shmps.federated.averaging import Mean
from shmps.federated.client import COUNTS
from shmps.federated.gathering import Gathering
from shmps.federated.model import Model
from shmps.federated.schedule import Buffered, Delay, Rounds
from shmps.federated.settings import Limits, RoundSettings
from shmps.runtime.pool.history import History
from shmps.runtime.seeding import seed_globals

if TYPE_CHECKING:
    from shmps.runtime.pool.coordinator_main import Coordinator


class Update(NamedTuple):
    """What an `aggregate` function gets for each client. The weights are read-only, and good for that call."""

    client: int
    weights: Any
    examples: float
    age: int
    metrics: dict[str, float]


class Federation(NamedTuple):
    model: Model
    settings: RoundSettings
    limits: Limits
    sync: bool
    delay: Delay
    aggregate: Callable[[list[Update], Any], Any] | None
    direction: int  # of a push that moves the model towards the mean; 0 without an optimizer
    evaluates: bool


def coordinate(coordinator: "Coordinator", federation: Federation) -> dict[str, Any]:
    return _Rounds(coordinator, federation).run()


class _Rounds:
    """Nothing that `_saved` reads changes in the middle of a round, so a checkpoint may come at any time."""

    def __init__(self, coordinator: "Coordinator", federation: Federation) -> None:
        self._coordinator, self._federation, saved = coordinator, federation, coordinator.state
        self._model, self._settings, self._limits = federation[:3]
        coordinator.pool.time_limit = self._limits.timeout
        self._version: int = saved.get("version", 0)
        kind = Rounds if federation.sync else Buffered
        self._schedule = kind(self._settings, federation.delay, coordinator.seed, saved.get("schedule", {}))
        self._between_rounds = self._schedule.saved()
        self._states = {client: state.tobytes() for client, state in saved.get("states", {}).items()}
        self._history, self._counts = History(saved.get("history")), Counter[str](saved.get("counts", {}))
        self._unevaluated: dict[str, float] | None = saved.get("unevaluated")  # the last round's entry
        self._failed_in_a_row = 0
        self._mean = None if federation.aggregate else Mean(self._model.size)
        self._gathering = Gathering(coordinator, self._model.size, self._mean, self._states)
        self._tables = {tensor.name: coordinator.writable(tensor.name) for tensor in self._model.tensors}
        for version, weights in sorted(saved.get("versions", {}).items()):
            coordinator.publish(version, weights)
        coordinator.publish(self._version)
        coordinator.state, coordinator.save = {}, self._saved

    def _saved(self) -> dict[str, Any]:
        """The run folder's format includes this."""
        oldest = self._version - (self._settings.max_age or 0)
        wanted = {version for _, _, version, _ in self._between_rounds["coming"] if oldest <= version < self._version}
        return {
            "version": self._version,
            "schedule": self._between_rounds,
            "versions": {version: dict(self._coordinator.read(version)) for version in sorted(wanted)},
            "states": {client: np.frombuffer(state, np.uint8) for client, state in self._states.items()},
            "history": self._history.saved(),
            "counts": dict(self._counts),
            "unevaluated": self._unevaluated,
        }

    def run(self) -> dict[str, Any]:
        gathering, faults = self._gathering, self._coordinator.faults
        while self._version < self._limits.rounds:
            self._round()
            if self._failed_in_a_row >= self._limits.patience:
                needed = f"with too few updates or no examples (a round needs {self._settings.buffer})"
                self._coordinator.checkpoint()
                raise faults.error(f"{self._failed_in_a_row} rounds in a row failed, {needed}")
        if faults.last and not self._counts["updates"]:
            raise faults.error("no client gave an update")
        if self._unevaluated:
            gathering.begin(self._version)
            self._begin_evaluation()
            self._end_evaluation()
        return {"history": self._history, "counts": self._counts, "rounds": self._version}

    def _round(self) -> None:
        gathering, schedule, needed = self._gathering, self._schedule, self._settings.buffer or 1
        gathering.begin(self._version)
        self._begin_evaluation()
        schedule.begin(self._version)
        while missing := needed - len(gathering.accepted):
            if gathering.lost.total() >= max(needed, self._settings.per_round or 1) or not (
                next_ := schedule.draw(missing)
            ):
                break
            gathering.run(next_)
        self._end_evaluation()
        examples = sum(each.examples for each in gathering.accepted)
        schedule.end(closed=not missing)
        if succeeded := not missing and examples > 0:
            self._apply(self._mean.row(examples) if self._mean else self._aggregated())
        self._record(succeeded, examples)
        self._coordinator.step()
        self._coordinator.publish(self._version)

    def _begin_evaluation(self) -> None:
        if self._unevaluated and self._federation.evaluates:
            self._gathering.start_evaluation()

    def _end_evaluation(self) -> None:
        if self._unevaluated:
            self._gathering.await_evaluation()
            self._report(
                self._unevaluated | {f"eval_{name}": value for name, value in self._gathering.evaluation.items()}
            )
            self._unevaluated = None

    def _aggregated(self) -> Any:
        model, rows, aggregate = self._model, self._gathering.rows.view(), self._federation.aggregate
        assert aggregate
        rows.flags.writeable = False
        updates = [
            Update(
                arrival.client,
                model.shaped(model.views(rows[slot]), copy=False),
                examples,
                self._version - arrival.version,
                dict(report.metrics),
            )
            for arrival, slot, examples, report in sorted(
                self._gathering.accepted, key=lambda each: each.arrival.client
            )
        ]
        seed_globals(self._coordinator.seed + self._version)
        weights = aggregate(updates, model.shaped(self._tables, copy=True))
        try:
            return model.row_of(weights)
        except InputError as error:
            raise InputError(f"what aggregate gave in round {self._version + 1} is refused: {error}") from None

    def _apply(self, row: Any) -> None:
        coordinator, direction, pushes = self._coordinator, self._federation.direction, {}
        for tensor, mean in zip(self._model.tensors, self._model.views(row).values(), strict=True):
            table = self._tables[tensor.name]
            if direction and not tensor.averaged:
                ends = (mean, table) if direction > 0 else (table, mean)
                pushes[tensor.name] = np.subtract(*ends, out=coordinator.gradient(tensor.name))
            else:
                table[...] = mean if tensor.counter is None else np.rint(mean)
        if pushes:
            coordinator.push(pushes)

    def _record(self, succeeded: bool, examples: float) -> None:
        accepted = self._gathering.accepted
        for arrival, _, _, report in accepted if succeeded else ():
            if report.state:
                self._states[arrival.client] = report.state
            else:
                self._states.pop(arrival.client, None)
        counts = dict.fromkeys(COUNTS[1:], 0) | (self._gathering.lost + self._schedule.lost)
        stale = sum(each.arrival.version != self._version for each in accepted)
        counts |= {"failed": int(not succeeded), "updates": len(accepted), "stale": stale}
        self._counts.update(counts)
        self._version, self._between_rounds = self._version + 1, self._schedule.saved()
        self._failed_in_a_row = 0 if succeeded else self._failed_in_a_row + 1
        if not succeeded and self._counts["failed"] <= self._limits.patience:
            lost, needed = counts["dropouts"] + counts["refused"], self._settings.buffer
            why = f"it lost {lost} clients and needs {needed} updates, as threshold says"
            why = "its clients had no examples" if len(accepted) == needed else why
            self._coordinator.say(f"round {self._version} failed and keeps the model: {why}")
        times = {"clock": self._schedule.clock, "seconds": self._coordinator.seconds()}
        entry = {"round": self._version, **counts, "examples": examples, **times, **self._gathering.metrics()}
        due = self._version % self._limits.evaluate_every == 0 or self._version == self._limits.rounds
        if self._federation.evaluates and due:
            self._unevaluated = entry
        else:
            self._report(entry)

    def _report(self, entry: dict[str, float]) -> None:
        self._history.add(entry)
        self._coordinator.report(int(entry["round"]), entry)
