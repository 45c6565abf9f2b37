"""The rounds in which hosts exchange changes. Every host takes part in every round.

A host that is training sends its changes and goes on; it takes in the replies at its next pause. One that waits, at a
barrier or at its end, sits through rounds. When all wait, they *settle*: every host gets every row that has changed,
so all have the same weights, up to rounding. Barriers, checkpoints and `shrink` happen then.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from shmps.errors import InputError
from shmps.memory import Arena
from shmps.ray.copies import Base, Layout, Parcel, Reply, Shard
from shmps.ray.news import Set, Shrink, Touched
from shmps.runtime.events import Pause
from shmps.settings import JobSettings
from shmps.tables.handles import Handles, raise_now
from shmps.tables.image import Image
from shmps.tables.specs import TableSpec


class Word(NamedTuple):
    """What a host tells all the others in a round."""

    pause: Pause | None = None  # None while it trains
    wants_checkpoint: bool = False
    shrinks: Sequence[Shrink] = ()
    dropped: Mapping[str, Any] = {}


class Offer(NamedTuple):
    """To the owner of a shard. Only the first owner gets the word, and passes it on."""

    waiting: bool
    parcels: dict[str, Parcel | None]
    word: Word | None


class Answer(NamedTuple):
    replies: dict[str, Reply | None]
    words: list[Any]


class Owner:
    """A host's shards of the shared copy. Each host's offer comes in a thread of its own."""

    def __init__(self, shards: dict[str, Shard], hosts: int) -> None:
        self.shards, self._hosts, self._lock = shards, hosts, threading.Lock()
        self._rounds: dict[int, tuple[dict[int, Offer], Future[list[Answer]]]] = {}

    def take_offer(self, number: int, host: int, offer: Offer) -> Answer:
        with self._lock:
            offers, answers = self._rounds.setdefault(number, ({}, Future()))
            offers[host] = offer
            if len(offers) == self._hosts:
                del self._rounds[number]
                try:
                    answers.set_result(self._answer([offers[host] for host in range(self._hosts)]))
                except BaseException as error:
                    answers.set_exception(error)
        return answers.result()[host]

    def _answer(self, offers: list[Offer]) -> list[Answer]:
        settling, words = all(offer.waiting for offer in offers), [offer.word for offer in offers]
        replies = {
            name: shard.combine([offer.parcels[name] for offer in offers], settling)
            for name, shard in self.shards.items()
        }
        return [Answer({name: each[host] for name, each in replies.items()}, words) for host in range(self._hosts)]


Send = Callable[[int, list[Offer]], Callable[[], list[Answer]]]  # of a round, to each owner; gives a way to wait


class Exchange:
    def __init__(
        self,
        image: Image,
        requests: Arena,
        specs: Mapping[str, TableSpec],
        settings: JobSettings,
        host: int,
        send: Send,
    ) -> None:
        self._requests, self._settings, self._host, self._send = requests, settings, host, send
        self._hosts = hosts = settings.hosts or 1
        self._handles = Handles(image, {}, settings.seed, raise_now)
        self._bases, shards = dict[str, Base](), dict[str, Shard]()
        for name, table in image.tables.items():
            self._handles.let_grow(name, specs[name], settings.seed)
            layout = Layout(name, specs[name], hosts, settings.seed)
            self._bases[name], shards[name] = (
                Base(layout, table),
                Shard(layout, table, host, settings.row_mean == "touching"),
            )
        self.owner, self.rounds, self.bytes = Owner(shards, hosts), 0, 0
        self._under_way: Callable[[], list[Answer]] | None = None
        self._shrinks: list[Shrink] = []
        self._steps: int | None = None
        self._next_checkpoint = time.monotonic() + settings.checkpoint_seconds
        self._wants_checkpoint = self._must_settle = False
        self.stopping = False  # set by another thread

    def meet(self, pause: Pause, save: Callable[[list[Pause]], None]) -> Any:
        """The tables stand still meanwhile. Gives a gather's values. `save` gets every host's pause, once settled."""
        news, own = pause.news, pause._replace(news=[])
        self._shrinks += [each for each in news if isinstance(each, Shrink)]
        due = self._note_time(max(pause.clocks))
        with ExitStack() as stack:
            for name, base in self._bases.items():
                stack.enter_context(base.sparing(_sets_of(name, news)))
            self._finish_round()
        if pause.kind == "parked" and not (self._must_settle or due):
            self._begin_round(Word(None, self._wants_checkpoint, list(self._shrinks)), news)
            return None
        while True:
            self._begin_round(Word(own, self._wants_checkpoint, list(self._shrinks)), news)
            words, news = self._finish_round(), []
            pauses = [word.pause for word in words if word.pause]
            if len(pauses) < self._hosts:
                continue
            self._shrink(words, own)
            kinds = {each.kind for each in pauses} - {"finished"}
            if kinds >= {"gather", "asked"}:
                raise InputError("all workers must call gather() and checkpoint() at the same points")
            if kinds <= {"asked"} or (kinds == {"parked"} and any(word.wants_checkpoint for word in words)):
                self._checkpoint(pauses, save)
            if kinds <= {pause.kind} or pause.kind == "parked":
                return [item if each.kind == "gather" else None for each in pauses for item in each.items]

    def _note_time(self, steps: int) -> bool:
        """Whether all hosts will find a checkpoint due by themselves, so that there is no need to ask first."""
        settings, every = self._settings, self._settings.checkpoint_every
        before, self._steps = max(steps - settings.exchange_every, 0) if self._steps is None else self._steps, steps
        saves = bool(settings.out or settings.restarts)
        due = self.stopping or bool(saves and every and steps // every > before // every)
        self._wants_checkpoint |= due or (saves and not every and time.monotonic() >= self._next_checkpoint)
        return due

    def _checkpoint(self, pauses: list[Pause], save: Callable[[list[Pause]], None]) -> None:
        self._wants_checkpoint = self._must_settle = False
        save(pauses)
        self._next_checkpoint = time.monotonic() + self._settings.checkpoint_seconds

    def _shrink(self, words: list[Word], own: Pause) -> None:
        """Only a host that called it can read its cutoff. What it finds idle, all drop."""
        if any(word.shrinks for word in words):
            dropped: dict[str, list[Any]] = {}
            for table, cutoff in self._shrinks:
                dropped.setdefault(table, []).append(self._bases[table].idle_ids(cutoff))
            self._shrinks = []
            self._begin_round(Word(own, dropped={name: np.concatenate(ids) for name, ids in dropped.items()}), [])
            for name, ids in (pair for word in self._finish_round() for pair in word.dropped.items()):
                self._bases[name].drop(ids)
                self.owner.shards[name].drop(ids)

    def _begin_round(self, word: Word, news: list[Any]) -> None:
        touched = {name: list[Any]() for name in self._bases}
        for each in news:
            if isinstance(each, Touched):
                touched[each.table].append(self._requests.array(each.ids[0], np.int64, (each.ids[1] // 8,)))
        parcels = {name: base.take(touched[name], _sets_of(name, news)) for name, base in self._bases.items()}
        for each in news:
            if isinstance(each, Touched):
                self._requests.free(*each.ids)
        offers = [
            Offer(bool(word.pause), {name: each[owner] for name, each in parcels.items()}, None if owner else word)
            for owner in range(self._hosts)
        ]
        self.rounds += 1
        self.bytes += sum(_bytes_in(offer.parcels) for owner, offer in enumerate(offers) if owner != self._host)
        self._under_way = self._send(self.rounds, offers)

    def _finish_round(self) -> list[Word]:
        if self._under_way is None:
            return []
        answers, self._under_way = self._under_way(), None
        for owner, answer in enumerate(answers):
            self.bytes += _bytes_in(answer.replies) * (owner != self._host)
            for name, reply in answer.replies.items():
                if reply:
                    self._bases[name].give(owner, reply)
        self._must_settle = any(word.wants_checkpoint or word.shrinks for word in answers[0].words)
        return answers[0].words


def _sets_of(table: str, news: list[Any]) -> list[Set]:
    return sorted((each for each in news if isinstance(each, Set) and each.table == table), key=lambda each: each.time)


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return int(getattr(value, "nbytes", 0))
