"""The weights of all tables at one moment."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmps.errors import InputError
from shmps.memory import Arena
from shmps.tables.image import STORAGES, Image
from shmps.tables.keyed import KeyedStorage, Rows
from shmps.tables.specs import Form
from shmps.tables.storage import Size, Storage, Tensors, as_ids, run_chores


class UnknownTableError(InputError, KeyError):
    __str__ = InputError.__str__


class Snapshot(Mapping[str, Any]):
    """A mapping from table names to weights. It never changes, and it outlives its job."""

    def __init__(self, image: Image) -> None:
        self._image = image

    @classmethod
    def of(cls, forms: Mapping[str, Form], tensors: Mapping[str, Tensors], facts: dict[str, Any]) -> "Snapshot":
        """In private memory, from each table's `Storage.tensors`."""
        forms = {name: form.weights_only() for name, form in forms.items()}
        sizes = (
            KeyedStorage.bytes_to_load(form, 1, len(tensors[name]["ids"]))
            if form.kind == "keyed"
            else STORAGES[form.kind].bytes_needed(form, 1)
            for name, form in forms.items()
        )
        image = Image.create(
            Arena.private(sum(size + 4096 for size in sizes) + 8 * len(repr((forms, facts)))), forms, 1, facts
        )
        run_chores([chore for name, storage in image.tables.items() for chore in storage.load(tensors[name])])
        return cls(image)

    @property
    def step(self) -> int:
        """How many steps the job had made."""
        return int(self._image.facts["step"])

    @property
    def iteration(self) -> int | None:
        """Its number in the model store, if it came from there."""
        return self._image.facts.get("iteration")

    @property
    def about(self) -> Any:
        """What the job was given as `about`."""
        return self._image.facts["about"]

    def __getitem__(self, name: str) -> Any:
        """An array; or for a keyed table, `Rows(ids, weights)` by ascending id."""
        tensors = self._storage(name).tensors()
        return Rows(tensors["ids"], tensors["weights"]) if "ids" in tensors else tensors["weights"]

    def lookup(self, name: str, ids: Any) -> NDArray[np.float32]:
        """A copy of the rows of `ids`. In a keyed table, unknown ids read as zeros."""
        storage = self._storage(name)
        try:
            return storage.lookup(as_ids(ids))
        except InputError as error:
            raise InputError(f"table {name!r}: {error}") from None

    def size(self, name: str) -> Size:
        return self._storage(name).size()

    def _storage(self, name: str) -> Storage:
        if name not in self._image.tables:
            raise UnknownTableError(f"unknown table {name!r}; the snapshot has {', '.join(map(repr, self)) or 'none'}")
        return self._image.tables[name]

    def __contains__(self, name: object) -> bool:
        return name in self._image.tables

    def __iter__(self) -> Iterator[str]:
        return iter(self._image.tables)

    def __len__(self) -> int:
        return len(self._image.tables)

    def __repr__(self) -> str:
        return f"<Snapshot at step {self.step} of {', '.join(self) or 'no tables'}>"

    def __reduce__(self) -> Any:
        tables = self._image.tables
        forms = {name: storage.form for name, storage in tables.items()}
        tensors = {
            name: {part: value for part, value in storage.tensors().items() if part in ("weights", "ids")}
            for name, storage in tables.items()
        }
        return Snapshot.of, (forms, tensors, self._image.facts)
