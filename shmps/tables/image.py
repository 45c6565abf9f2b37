"""An image is an arena that holds a set of tables and says what they are. Live tables and snapshots are both images."""

import json
from collections.abc import Mapping
from typing import Any, Self

from shmps.initializers import Initializer
from shmps.memory import LINE, Arena
from shmps.tables.keyed import KeyedStorage
from shmps.tables.records import Header
from shmps.tables.specs import Form, TableSpec
from shmps.tables.storage import Chore, DenseStorage, FixedStorage, Storage, run_chores

STORAGES: dict[str, type[Storage]] = {"dense": DenseStorage, "fixed": FixedStorage, "keyed": KeyedStorage}
_NOTE_ROOM = 1 << 20


def sparse_shards(workers: int) -> int:
    """A power of two, so many that a slow worker's share can be taken over, and a shard's work fits the cache."""
    return min(256, 1 << max(4 * workers - 1, 15).bit_length())


def form_from_json(stored: list[Any]) -> Form:
    kind, shape, state, rowwise = stored
    return Form(kind, tuple(shape), tuple(state), rowwise)


def first_values(name: str, spec: TableSpec, seed: int) -> tuple[Any, dict[str, float]]:
    init = spec.init.draw(name, seed) if isinstance(spec.init, Initializer) else spec.init
    return init, spec.optimizer.starting_state()


class Image:
    """The arena's note is JSON: `headers`, `forms`, and whatever `facts` the image's maker added."""

    _layout: str

    def __init__(self, arena: Arena, forms: Mapping[str, Form], headers: int, facts: dict[str, Any]) -> None:
        self.arena, self.facts = arena, facts
        self.tables = {
            name: STORAGES[form.kind](arena, form, headers + number * Header.SIZE)
            for number, (name, form) in enumerate(forms.items())
        }

    @classmethod
    def open(cls, arena: Arena) -> Self:
        note = json.loads(arena.note)
        forms = {name: form_from_json(form) for name, form in note["forms"].items()}
        image = cls(arena, forms, note["headers"], note["facts"])
        for storage in image.tables.values():
            storage.bind()
        return image

    @classmethod
    def create(cls, arena: Arena, forms: Mapping[str, Form], shards: int, facts: dict[str, Any]) -> Self:
        """The tables are yet to be initialized or filled."""
        headers = arena.allocate(len(forms) * Header.SIZE)
        image = cls(arena, forms, headers, facts)
        image._layout = json.dumps({"headers": headers, "forms": forms, "shards": shards})
        image.write_facts(facts)
        for storage in image.tables.values():
            storage.allocate(shards)
            storage.bind()
        return image

    def write_facts(self, facts: dict[str, Any]) -> None:
        """For the image's maker."""
        self.facts, self.arena.note = facts, f'{self._layout[:-1]}, "facts": {json.dumps(facts)}}}'.encode()

    def bytes_of_weights(self) -> int:
        """Enough for `copy_weights`, as the tables are now."""
        sizes = (
            storage.bytes_of_weights()
            if isinstance(storage, KeyedStorage)
            else storage.bytes_needed(storage.form.weights_only(), 0)
            for storage in self.tables.values()
        )
        return sum(size + 3 * LINE for size in sizes) + len(self.arena.note) + 16 * LINE

    def copy_weights(self, facts: dict[str, Any], arena: Arena | None = None) -> "Image":
        """An image of the weights alone, in an empty arena or else in private memory. The tables must stand still."""
        arena = arena or Arena.private(self.bytes_of_weights() + len(json.dumps(facts)) + _NOTE_ROOM)
        forms = {name: storage.form.weights_only() for name, storage in self.tables.items()}
        copy = Image.create(arena, forms, json.loads(self.arena.note)["shards"], self.facts | facts)
        chores: list[Chore] = []
        for own, theirs in zip(copy.tables.values(), self.tables.values(), strict=True):
            own.header.updates = theirs.header.updates
            chores += own.copy_weights(theirs)
        run_chores(chores)
        return copy
