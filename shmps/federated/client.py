"""What a worker does with a client: it gives it the round's model and its own state, and checks what comes back."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmps.checkpoints import plain
from shmps.errors import InputError
from shmps.federated.averaging import privatise, rebase
from shmps.federated.model import Model
from shmps.federated.settings import RoundSettings
from shmps.runtime.pool.slots import Task
from shmps.runtime.pool.streams import Streams
from shmps.runtime.seeding import seed_globals
from shmps.tables.handles import as_number

if TYPE_CHECKING:
    from shmps.runtime.pool.runner_main import Runner

EVALUATION = -1  # a task's key; the others are clients' ids
COUNTS = ("round", "failed", "updates", "dropouts", "refused", "dropped", "stale")
_TAKEN = {*COUNTS, "examples", "clock", "seconds", "step"}
_MOST_EXAMPLES = 1e15


class Client:
    """One client in one round."""

    def __init__(self, number: int, round_: int, version: int, rng: np.random.Generator, state: dict[str, Any]) -> None:
        self.id, self.round, self.version, self.rng, self.state = number, round_, version, rng, state
        self.metrics: dict[str, float] = {}

    def log(self, /, **values: float) -> None:
        """Reports numbers. The history has their mean over the round's clients, weighted by examples."""
        for name in values.keys() & _TAKEN:
            raise InputError(f"the history has its own {name!r}: log under another name")
        self.metrics |= _numbers(values)


class Report(NamedTuple):
    """What goes back beside the weights and the examples, if there is any of it."""

    state: bytes | None = None
    metrics: Mapping[str, float] = {}
    refusal: str | None = None


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in values.items()}
    except (TypeError, ValueError) as error:
        raise InputError(f"each of {', '.join(map(str, values))} must be one number: {error}") from None


class Host:
    """Runs one worker's tasks. The pool's common word is the current version; a task's own may be older."""

    def __init__(
        self,
        model: Model,
        settings: RoundSettings,
        evaluate: Callable[..., Any] | None,
        runner: "Runner",
        function: Callable[..., Any],
        arguments: Sequence[Any],
    ) -> None:
        self._model, self._settings, self._runner = model, settings, runner
        self._evaluate, self._function, self._arguments = evaluate, function, arguments
        self._rows, self._current = runner.slots.buffers(np.float32, model.size), runner.slots.common(np.int64, 1)
        self._own, self._noise = Streams(runner.seed, b"client"), Streams(runner.seed, b"noise")

    def _weights(self, version: int) -> Mapping[str, Any]:
        weights = self._runner.store.weights(version)
        assert weights, "the coordinator keeps every version that a task needs"
        return weights

    def __call__(self, slot: int, task: Task) -> float:
        current, stored = int(self._current[0]), self._runner.take_note(slot)
        rng = self._own.start(task.key, current)
        seed_globals(int(rng.bit_generator.random_raw()))
        weights = self._model.shaped(self._weights(task.version), copy=True)
        if task.key == EVALUATION and self._evaluate:
            found = self._evaluate(weights, *self._arguments)
            if not isinstance(found := {} if found is None else found, Mapping):
                raise InputError(f"evaluate must return a dict of numbers, not {type(found).__name__}")
            self._runner.send_note(slot, Report(metrics=_numbers(found)))
            return 0.0
        client = Client(task.key, current + 1, task.version, rng, plain.loads(stored) if stored else {})
        returned = self._function(client, weights, *self._arguments)
        try:
            examples = self._take(returned, self._rows[slot])
            report = Report(_encoded(client.state), client.metrics)
        except InputError as error:
            examples, report = 0.0, Report(refusal=str(error))
        else:
            self._adjust(self._rows[slot], client, current)
        if any(report):
            self._runner.send_note(slot, report)
        return examples

    def _take(self, returned: Any, row: Any) -> float:
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise InputError("the function must return (weights, examples); metrics go to client.log")
        if not 0 <= (examples := as_number(returned[1])) <= _MOST_EXAMPLES:
            raise InputError(f"its count of examples must be a number from 0, not {returned[1]!r:.40}")
        self._model.write(returned[0], row)
        return examples

    def _adjust(self, row: Any, client: Client, current: int) -> None:
        settings = self._settings
        if settings.clip or settings.noise:
            rng = self._noise.start(client.id, current)
            privatise(self._model, row, self._weights(client.version), settings.clip, settings.noise, rng)
        if age := current - client.version:
            base = {name: array.copy() for name, array in self._weights(client.version).items()}
            rebase(self._model, row, base, self._weights(current), (1 + age) ** -settings.discount)


def _encoded(state: Any) -> bytes | None:
    try:
        return plain.dumps(state) if type(state) is not dict or state else None
    except InputError as error:
        raise InputError(f"client.state cannot be kept: {error}") from None
