"""What a user's function gets."""

import builtins
import operator
import pickle
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, Literal, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmps.errors import InputError
from shmps.runtime import meetings, queues
from shmps.runtime.batches import Dealer
from shmps.runtime.child import Link
from shmps.runtime.control import BARRIER, CHORES, LEAVE, STEP
from shmps.runtime.events import Logged, Noted
from shmps.runtime.payload import pickle_value
from shmps.runtime.ports import DensePort, Floats, Port, SparsePort
from shmps.runtime.requests import Route
from shmps.runtime.session import SYNC, Session
from shmps.tables.handles import as_number, checked_rate
from shmps.tables.keyed import KeyedStorage
from shmps.tables.records import AGE_MASK, LOOKUP, PULL
from shmps.tables.storage import Size

Pool = Literal["sum", "mean"] | None
Kind = TypeVar("Kind", bound=Port)
_MOST_ROUTES = 256
_LEAST_WEIGHT, _MOST_WEIGHT = 1e-30, 1e15


class Worker:
    """One worker's access to the job, for one thread. docs/api.md describes each method in full."""

    rank: int
    count: int
    seed: int
    """The job's seed, the same in every worker."""
    steps: int
    """How many steps this worker has ended, also before a resume."""
    state: dict[str, Any]
    """Plain values and arrays that checkpoints keep."""

    def __init__(self, session: Session, launcher: Link, scheduler: Link, record: dict[str, Any]) -> None:
        first, self.count = session.plan.ranks
        self.rank, self.seed = first + session.context.rank, session.plan.settings.seed
        self.steps, self.state = record.get("steps", 0), record.get("state", {})
        self._session, self._launcher, self._scheduler, self._record = session, launcher, scheduler, record
        self._dealer = Dealer(
            self.rank, self.count, self.seed, record.get("batches"), self._progress, lambda: self.steps
        )
        self._ports: dict[str, Port] = {
            name: (DensePort if storage.form.kind == "dense" else SparsePort)(session, name, number)
            for number, (name, storage) in enumerate(session.image.tables.items())
        }
        self._pulls: dict[Any, Route] = {}
        self._pushes: dict[Any, Route] = {}
        self._chores: list[tuple[Port, Callable[[], Any]]] = []
        self._mirrors: dict[str, Floats] = {}
        self._refreshed: builtins.set[str] = set()  # mirrors, by a push in this step
        self._keepers: dict[str, Callable[[], Any]] = {}  # of what adapters need after a resume; None for nothing
        self._pushed = False  # since the last step
        self._context, self._sync = session.address, session.context.mode == SYNC
        self._seat = session.control.seats[session.context.rank]
        self._meet = meetings.meet.function
        self._keep_pace = None if self._sync else meetings.keep_pace.function

    @cached_property
    def rng(self) -> np.random.Generator:
        """This worker's own generator, from the job's seed and the rank."""
        generator = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self.rank,)))
        if saved := self._record.get("rng"):
            generator.bit_generator.state = saved
        return generator

    @overload
    def pull(
        self, name: str, ids: Any = None, out: Any = None, *, offsets: Any = None, pool: Pool = None
    ) -> Floats: ...
    @overload
    def pull(
        self,
        name: list[str] | tuple[str, ...] | Mapping[str, Any],
        ids: Any = None,
        out: Any = None,
        *,
        offsets: Any = None,
        pool: Any = None,
    ) -> dict[str, Floats]: ...
    def pull(self, name: Any, ids: Any = None, out: Any = None, *, offsets: Any = None, pool: Any = None) -> Any:
        """A copy of a dense table, or of the rows of `ids`. With several names, the rest are dicts by name."""
        return self._read(PULL, name, ids, out, offsets, pool)

    def lookup(self, name: Any, ids: Any = None, out: Any = None, *, offsets: Any = None, pool: Any = None) -> Any:
        """As `pull`, but it creates no rows: unknown ids read as zeros."""
        return self._read(LOOKUP, name, ids, out, offsets, pool)

    def _read(self, kind: int, name: Any, ids: Any, out: Any, offsets: Any, pool: Any) -> Any:
        if isinstance(name, str):
            route = self._pulls.get(name) or self._route(self._pulls, name)
            return route.pull(kind, (out,), route.nothing if ids is None else (ids,), (offsets,), (pool,))[0]
        names = self._names(name)
        if not names:
            return {}
        route = self._pulls.get(names) or self._route(self._pulls, names)
        ids = name if ids is None and isinstance(name, Mapping) else ids
        outs = self._each(route, names, out)
        results = route.pull(kind, outs, *(self._each(route, names, given) for given in (ids, offsets, pool)))
        whole = results is outs and type(out) is dict and len(out) == len(names)
        return out if whole else dict(zip(names, results, strict=True))

    def push(
        self, name: str | Mapping[str, Any], grad: Any = None, ids: Any = None, *, offsets: Any = None, pool: Any = None
    ) -> None:
        """Sends a gradient, or a dict of them as one request. A bad one is refused whole, with InputError."""
        if isinstance(name, str):
            route = self._pushes.get(name) or self._route(self._pushes, name)
            route.push((grad,), route.nothing if ids is None else (ids,), (offsets,), (pool,))
        elif isinstance(name, Mapping) and grad is None:
            names = tuple(name)
            route = self._pushes.get(names) or self._route(self._pushes, names)
            route.push(tuple(name.values()), *(self._each(route, names, given) for given in (ids, offsets, pool)))
        else:
            raise self._refusal("push takes a name and a gradient, or one dict of gradients by name")
        self._pushed = True
        if self._mirrors:
            self._refreshed.update([name] if isinstance(name, str) else name)

    def step(self, weight: float = 1) -> None:
        """Ends this worker's step, and waits as the mode says. In sync mode `weight` is its share of the mean."""
        try:
            sound, weight = _LEAST_WEIGHT <= weight <= _MOST_WEIGHT or weight == 0, float(weight)
        except (TypeError, ValueError):
            sound = False
        if not sound:
            raise self._refusal(
                f"a step's weight must be 0, or from {_LEAST_WEIGHT:g} to {_MOST_WEIGHT:g}, not {weight!r}"
            )
        self.steps += 1
        self._pushed = False
        if self._keep_pace is None:
            if (
                self._attend(STEP, weight) if self._chores else self._meet(self._context, STEP, weight)
            ) == meetings.PARK:
                self._park()
            return
        steps = 1
        while self._keep_pace(self._context, steps) == meetings.PARK:
            self._park()
            steps = 0
        if self._mirrors:
            self._refresh_mirrors()

    def batches(
        self, rows: int, size: int, epochs: int = 1, shuffle: bool = True, *, call: int | None = None
    ) -> Iterator[NDArray[np.int64]]:
        """This worker's share of each batch of `size` row numbers. A share may be empty."""
        return self._dealer.batches(rows, size, epochs, shuffle, call)

    def gradient(self, name: str) -> Floats:
        """A dense table's shared gradient buffer. Fill it and push it: nothing is copied."""
        return self._port(name, DensePort, "gradient").gradient

    def weights(self, name: str) -> Floats:
        """A read-only array that shows a dense table's current weights after each step, with no need to pull."""
        port = self._port(name, DensePort, "weights")
        if self._sync:
            return port.table_view.view()
        if name not in self._mirrors:
            self._mirrors[name] = self.pull(name, out=port.mirror)
        view = self._mirrors[name].view()
        view.flags.writeable = False
        return view

    def set(self, name: str, values: ArrayLike, ids: Any = None) -> None:
        """Sets weights outright and leaves the optimizer's state. In sync mode, at the next step or barrier."""
        port = self._port(name, Port if ids is None else SparsePort, "set with ids")
        shape = port.storage.form.shape
        if isinstance(port, SparsePort) and (ids is not None or isinstance(port.storage, KeyedStorage)):
            ids = port.checked_ids(ids).copy()
            shape = (*ids.shape, port.dim)
            try:
                port.storage.check_ids(ids)
            except InputError as error:
                raise port.refusal(str(error)) from None
        array = port.floats(values, shape, "the values").copy()
        if not np.isfinite(array).all():
            raise port.refusal("the values hold NaN or infinity")
        self._change(port, partial(port.storage.assign, array, ids))

    def shrink(self, name: str, idle: int) -> None:
        """Drops the ids with no push in a keyed table's last `idle` updates. It takes effect when `set` would."""
        port = self._port(name, Port, "shrink")
        if not isinstance(port.storage, KeyedStorage):
            raise port.refusal("only a keyed table can shrink")
        if not hasattr(idle, "__index__") or not 0 <= operator.index(idle) <= AGE_MASK:
            raise port.refusal(f"idle must be a whole number from 0 to {AGE_MASK:,}, not {idle!r}")
        self._shrink(port, int(idle))

    def _shrink(self, port: Any, idle: int) -> None:
        self._change(port, partial(port.storage.shrink, idle))

    def set_lr(self, name: str, lr: float) -> None:
        """Replaces a table's learning rate or schedule from its next update on. Workers that call it must agree."""
        port = self._port(name, Port, "set_lr")
        try:
            port.storage.header.lr = checked_rate(lr)
        except InputError as error:
            raise port.refusal(str(error)) from None

    def size(self, name: str) -> Size:
        """A table's rows, and the bytes that it takes with its state and index."""
        return self._port(name, Port, "size").storage.size()

    def log(self, /, **values: float) -> None:
        """Reports numbers. The result's `metrics` has their mean over the workers, for each step."""
        try:
            numbers = {name: float(value) for name, value in values.items()}
        except (TypeError, ValueError) as error:
            raise self._refusal(f"log takes one number for each of {', '.join(values)}: {error}") from None
        self._launcher.send(Logged(self.rank, self.steps, numbers))

    def barrier(self) -> None:
        """Waits until every live worker has called it. Meanwhile this worker sits out the others' steps."""
        self._all_meet(None)

    def _all_meet(self, question: tuple[Any, ...] | None) -> Any:
        self._attend(BARRIER, 0)
        answer = question and self._scheduler.ask(question)
        if self._mirrors:
            self._refreshed.clear()
            self._refresh_mirrors()
        return answer

    def gather(self, value: Any) -> list[Any]:
        """Every live worker's value, by rank; None for those that have returned. All of them must call it."""
        pickled = pickle_value(value, f"worker {self.rank}: the value given to gather cannot be sent")
        return [each and pickle.loads(each) for each in self._all_meet(("gather", pickled))]

    def checkpoint(self, score: float | None = None) -> None:
        """Takes a checkpoint, once all workers call it. The one with the lowest score becomes the job's model."""
        if score is not None and not np.isfinite(as_number(score)):
            raise self._refusal(f"a checkpoint's score must be finite, not {score!r}")
        if self._pushed and self._sync:
            raise self._refusal("call step() before checkpoint(), since pending pushes cannot be saved")
        self._all_meet(("asked", self._encode(), None if score is None else float(score)))

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"worker {self.rank}: {reason}")

    def _port(self, name: str, kind: type[Kind], method: str) -> Kind:
        port = self._ports.get(name) if isinstance(name, str) else None
        if port is None:
            raise self._refusal(f"unknown table {name!r}; the job has {', '.join(map(repr, self._ports)) or 'none'}")
        if not isinstance(port, kind):
            raise port.refusal(f"{method} is for {'dense' if kind is DensePort else 'sparse'} tables")
        return port

    def _names(self, given: Any) -> tuple[str, ...]:
        try:
            hash(names := tuple(given))
            return names
        except TypeError:
            raise self._refusal(f"a table's name or a list of names is needed, not {given!r}") from None

    def _route(self, routes: dict[Any, Route], key: str | tuple[str, ...]) -> Route:
        chosen = [self._port(name, Port, "") for name in ([key] if isinstance(key, str) else key)]
        if len({port.name for port in chosen}) < len(chosen):
            raise self._refusal(f"a request names a table twice: {key}")
        if len(routes) > len(self._ports) + _MOST_ROUTES:
            routes.clear()
        routes[key] = Route(self._session, chosen, pushing=routes is self._pushes)
        return routes[key]

    def _each(self, route: Route, names: tuple[str, ...], given: Any) -> tuple[Any, ...]:
        """From a dict by name, or one value for all, to a tuple in the order of the names."""
        if given is None:
            return route.nothing
        if not isinstance(given, Mapping):
            return (given,) * len(names)
        if tuple(given) == names:
            return tuple(given.values())
        if strays := given.keys() - names:
            raise self._refusal(f"{strays.pop()!r} is not among this request's tables")
        return tuple(map(given.get, names))

    def _refresh_mirrors(self) -> None:
        bounded = self._session.plan.settings.mode == "bounded"  # then what came in while it waited must show too
        if bounded or not self._refreshed.issuperset(self._mirrors):
            stale = {name: mirror for name, mirror in self._mirrors.items() if bounded or name not in self._refreshed}
            self.pull(list(stale), out=stale)
        self._refreshed.clear()

    def _change(self, port: Port, chore: Callable[[], Any]) -> None:
        """Sync workers read without locks, so a change waits until all of them are at a meeting."""
        self._chores.append((port, chore))
        self._refreshed.discard(port.name)
        if not self._sync:
            self._do_chores()

    def _do_chores(self) -> None:
        while self._chores:
            port, chore = self._chores.pop(0)
            queues.hold_table(self._context, port.number, True)
            try:
                chore()
            except BaseException as error:
                self._launcher.fail(error)  # the table may be half changed
            queues.hold_table(self._context, port.number, False)

    def _attend(self, intent: int, weight: float) -> int:
        if self._chores:
            self._meet(self._context, intent | CHORES, weight)
            self._do_chores()
        return self._meet(self._context, intent, weight)

    def _progress(self) -> object:
        from shmps.checkpoints import plain

        return self.steps, plain.dumps(self.state)

    def _encode(self, skip: bool = False) -> bytes | None:
        if not self._session.plan.resumable:
            return None
        from shmps.checkpoints import plain

        rng = self.rng.bit_generator.state if "rng" in vars(self) else self._record.get("rng")
        record = {"steps": self.steps, "rng": rng, "batches": self._dealer.position(), "skip": skip}
        if kept := {name: value for name, keeper in self._keepers.items() if (value := keeper()) is not None}:
            record["kept"] = kept
        try:
            return plain.dumps(record | {"state": {} if skip else self.state})
        except InputError as error:
            raise self._refusal(f"worker.state cannot be saved: {error}") from None

    def _park(self) -> None:
        self._seat.parked = 1
        self._scheduler.ask(("parked", self._encode()))
        self._seat.parked = 0

    def _note(self, event: str, **facts: Any) -> None:
        self._launcher.send(Noted(event, facts))

    def _finish(self) -> None:
        """A resumed job runs this worker's function again, to end at once, unless that would repeat a push."""
        skip = self._pushed or self._record.get("skip", False)
        self._dealer.check_finished()
        try:
            farewell = ("finished", self._encode(skip))
        except InputError:
            farewell = ("finished", self._encode(skip=True))
        if not self._sync:
            self._scheduler.send(farewell)
        pending = self._sync and self._session.has_pending_requests()
        self._attend(LEAVE | STEP * pending, self._pushed)
        if self._sync:
            self._scheduler.send(farewell)
