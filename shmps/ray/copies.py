"""The two copies that an exchange needs beside a table: a host's base, and its shard of the shared copy."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import psutil

from shmps.linux import sparse_memory
from shmps.memory import Arena
from shmps.optimizers import FTRL, Sum
from shmps.ray import geo
from shmps.ray.news import Set
from shmps.structs import address_of
from shmps.tables.apply import boundary
from shmps.tables.handles import Handles, raise_now
from shmps.tables.image import Image
from shmps.tables.keyed import KeyedStorage
from shmps.tables.specs import Form, TableSpec
from shmps.tables.storage import Storage, run_chores


class Parcel(NamedTuple):
    """One table's part of what a host sends to the owner of a shard. A dense table is one row, with the id 0."""

    sets: list[tuple[Any, Any]]  # ids and their new values, which come before the changes
    ids: Any
    changes: Any


class Reply(NamedTuple):
    ids: Any  # when settling
    chosen: Any  # otherwise: a mask on the ids of the parcel
    rows: Any


class Layout:
    """Which host owns what of a table. A dense one is cut into a run for each host."""

    def __init__(self, name: str, spec: TableSpec, hosts: int, seed: int) -> None:
        self.name, self.spec, self.hosts, self._seed = name, spec, hosts, seed
        self.kind, self._size = spec.form.kind, math.prod(spec.form.shape)

    def run_of(self, owner: int) -> slice:
        return slice(boundary(self._size, self.hosts, owner), boundary(self._size, self.hosts, owner + 1))

    def split(self, ids: Any) -> list[Any]:
        """For each owner, the positions of its ids."""
        order, ends = np.empty(len(ids), np.int64), np.zeros(self.hosts + 1, np.int64)
        geo.order_by_owner(ids, self.kind == "keyed", order, ends)
        return np.split(order, ends[:-2])

    def private(self, form: Form) -> tuple[Any, Handles]:
        """An empty table in this process's own memory, whose new rows start as the job's do. Keep the handles."""
        room = (
            psutil.virtual_memory().total // 2 if form.kind == "keyed" else form.shape[0] * form.row_bytes + (1 << 20)
        )
        image = Image.create(Arena.private(room), {self.name: form}, 16, {})
        run_chores(image.tables[self.name].initialize(0.0, dict.fromkeys(form.state, 0.0)))
        handles = Handles(image, {}, self._seed, raise_now)
        handles.let_grow(self.name, self.spec, self._seed, with_state=False)
        return image.tables[self.name], handles


def _weights_of(table: Storage) -> dict[str, Any]:
    return {part: tensor for part, tensor in table.tensors().items() if part in ("ids", "weights")}


class Base:
    """A host's side of one table. Its methods need the table to stand still."""

    def __init__(self, layout: Layout, table: Any) -> None:
        self._layout, self._table, self._updates = layout, table, table.header.updates
        self._dim, self._sent = table.form.dim, list[tuple[Any, Any]]()
        if layout.kind == "keyed":
            self._base = np.frombuffer(
                sparse_memory(4 * (self._dim + 1) * (table.arena.reach // table.table.stride)), "f4"
            )
            self._take_rows(table.all_ids())
        else:
            self._base = table.tensors()["weights"].flatten()

    def _bases(self, ids: Any, own: Any) -> Any:
        if self._layout.kind == "fixed":
            return self._base.ctypes.data + 4 * self._dim * ids
        geo.find_bases(self._table.address, ids, own, self._base.ctypes.data, bases := np.empty(len(ids), np.int64))
        return bases

    def _existing(self, ids: Any) -> tuple[Any, Any, Any]:
        """Those of the ids that have been admitted, their rows and their bases."""
        own = self._table.addresses(ids, create=False)
        if not own.all():
            ids, own = ids[own != 0], own[own != 0]
        return ids, own, self._bases(ids, own)

    def take(self, touched: list[Any], sets: list[Set]) -> list[Parcel | None]:
        """A parcel for each owner. A row that was set has its new value as its base."""
        updated, self._updates = self._table.header.updates != self._updates, self._table.header.updates
        if not (updated or sets):
            return [None] * self._layout.hosts
        if self._layout.kind == "dense":
            return self._take_dense(sets[-1].values.ravel() if sets else None)
        if self._layout.spec.optimizer.moves_every_row:
            touched = [self._table.all_ids()]
        assigned = [
            (self._table.all_ids() if each.ids is None else each.ids, each.values.reshape(-1, self._dim))
            for each in sets
        ]
        for ids, values in assigned:
            bases, plain = self._bases(ids, self._table.addresses(ids, create=True)), geo.Derivation.new()
            geo.receive(bases, bases, self._dim, values.ravel(), address_of(plain))
        parts = [[(ids[own], values[own]) for own in self._layout.split(ids)] for ids, values in assigned]
        ids = np.concatenate([np.empty(0, np.int64), *touched])
        self._sent = []
        return [
            Parcel([each[owner] for each in parts], *self._take_rows(ids[own]))
            for owner, own in enumerate(self._layout.split(ids))
        ]

    def _take_rows(self, ids: Any) -> tuple[Any, Any]:
        ids, own, bases = self._existing(ids)
        kept, changes = self._changes(own, bases, self._dim)
        return ids[kept], changes

    def _changes(self, own: Any, bases: Any, dim: int) -> tuple[Any, Any]:
        changes, kept = np.empty(len(own) * dim, np.float32), np.empty(len(own), np.int64)
        kept = kept[: geo.take_changes(own, bases, dim, changes, kept)]
        self._sent.append((own, bases) if len(kept) == len(own) else (own[kept], bases[kept]))
        return kept, changes[: len(kept) * dim]

    def _dense_run(self, owner: int) -> tuple[Any, Any, int]:
        run = self._layout.run_of(owner)
        starts = (self._table.table.data, self._base.ctypes.data)
        return np.array([starts[0] + 4 * run.start]), np.array([starts[1] + 4 * run.start]), run.stop - run.start

    def _take_dense(self, values: Any) -> list[Parcel | None]:
        self._sent, parcels = [], list[Parcel | None]()
        if values is not None:
            self._base[:] = values
        for owner in range(self._layout.hosts):
            sets = [] if values is None else [(np.zeros(1, np.int64), values[None, self._layout.run_of(owner)])]
            parcels.append(Parcel(sets, *self._changes(*self._dense_run(owner))))
        return parcels

    @contextmanager
    def sparing(self, sets: list[Set]) -> Iterator[None]:
        """A reply that was under way is older than a `set`, and must not add to its values."""
        if not sets:
            yield
            return
        table, whole = self._table, any(each.ids is None for each in sets)
        ids = None if whole else np.concatenate([each.ids for each in sets])
        values = table.tensors()["weights"].copy() if whole else table.lookup(ids)
        yield
        table.assign(values, ids)

    def give(self, owner: int, reply: Reply) -> None:
        if self._layout.kind == "dense":
            own, bases, dim = self._dense_run(owner)
        elif reply.ids is None:
            (own, bases), dim = (each[reply.chosen] for each in self._sent[owner]), self._dim
        else:
            own = self._table.addresses(reply.ids, create=True, touch=True)
            bases, dim = self._bases(reply.ids, own), self._dim
        derivation = self._derivation()
        geo.receive(own, bases, dim, reply.rows, address_of(derivation))

    def _derivation(self) -> geo.Derivation:
        rule, header, table = self._layout.spec.optimizer, self._table.header, self._table.table
        if not isinstance(rule, FTRL):
            return geo.Derivation.new()
        rate = rule.rate(header.updates + 1 - header.origin) if callable(rule.rate) else rule.rate
        rate = header.lr if header.lr >= 0 else rate
        return geo.Derivation.new(rate=rate, n=table.state, z=table.state + table.gap, **rule.constants())

    def idle_ids(self, cutoff: int) -> Any:
        return self._table.idle_ids(max(self._table.header.updates - cutoff, 0))

    def drop(self, ids: Any) -> None:
        self._base[(self._existing(ids)[2] - self._base.ctypes.data) // 4 + self._dim] = 0
        self._table.drop(ids)


class Shard:
    """One host's part of the shared copy of a table."""

    def __init__(self, layout: Layout, table: Any, owner: int, by_touches: bool) -> None:
        self._layout, self._changed = layout, list[tuple[Any, Any]]()  # ids and rows, since the hosts last settled
        whole = isinstance(layout.spec.optimizer, Sum) and not layout.spec.averages
        self._divisor = 1 if whole else 0 if by_touches or layout.kind == "dense" else layout.hosts
        tensors = _weights_of(table)
        if layout.kind == "keyed":
            own = layout.split(tensors["ids"].view(np.int64))[owner]
            tensors, shape = {part: tensor[own] for part, tensor in tensors.items()}, table.form.shape
        else:
            weights = tensors["weights"]
            own = (
                weights.reshape(1, -1)[:, layout.run_of(owner)]
                if layout.kind == "dense"
                else weights[owner :: layout.hosts]
            )
            tensors, shape = {"weights": own}, own.shape
        self._dim = shape[1]
        self._rows, self._handles = layout.private(
            Form("keyed" if "ids" in tensors else "fixed", shape, geo.SHARED_STATE, True)
        )
        run_chores(self._rows.load(tensors))

    def _places(self, ids: Any) -> Any:
        return ids // self._layout.hosts if self._layout.kind == "fixed" else ids

    def _touch(self, ids: Any, touches: int, host: int) -> Any:
        rows, fresh = self._rows.addresses(self._places(ids), create=True), np.empty(len(ids), np.int64)
        if count := geo.count_touches(rows, self._dim, touches, host, fresh):
            self._changed.append((ids[fresh[:count]], rows[fresh[:count]]))
        return rows

    def _news(self, rows: Any, host: int) -> tuple[Any, Any]:
        out, chosen = np.empty(len(rows) * self._dim, np.float32), np.empty(len(rows), np.uint8)
        count = geo.read_news(rows, self._dim, 1 + host, out, chosen)
        return chosen.view(bool), out[: count * self._dim]

    def combine(self, parcels: Sequence[Parcel | None], settling: bool) -> list[Reply | None]:
        """In the hosts' order. Each gets the rows that others changed: of those that it sent, or if `settling` all."""
        given, dense = {host: parcel for host, parcel in enumerate(parcels) if parcel}, self._layout.kind == "dense"
        for ids, values in (each for parcel in given.values() for each in parcel.sets):
            self._rows.assign(values, self._places(ids))
            self._touch(ids, 0, geo.SEVERAL)
        whole = self._divisor <= 1 and not dense  # then a change that one host alone made comes back as it went
        rows = {host: self._touch(parcel.ids, 1, 1 + host if whole else geo.SEVERAL) for host, parcel in given.items()}
        for host, parcel in given.items():
            geo.add_changes(rows[host], self._dim, parcel.changes, self._divisor)
        hosts = range(len(parcels))
        if not (settling or dense):
            return [Reply(None, *self._news(rows[host], host)) if host in rows else None for host in hosts]
        if not self._changed:
            return [None] * len(parcels)
        (ids, changed), self._changed = map(np.concatenate, zip(*self._changed, strict=True)), []
        news = [self._news(changed, host) for host in hosts]
        geo.clear_marks(changed, self._dim)
        return [Reply(ids[chosen], None, values) for chosen, values in news]

    def drop(self, ids: Any) -> None:
        assert isinstance(self._rows, KeyedStorage)
        self._rows.drop(ids)
