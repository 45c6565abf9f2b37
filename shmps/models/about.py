"""What a run remembers about its built-in model, as the `about` of its manifest."""

from typing import Any

import msgspec
from msgspec import Struct, field

from shmps.data.schema import Schema
from shmps.errors import InputError, RunFolderError
from shmps.models.model import Model
from shmps.models.plan import Plan

VERSION = 1
MODELS = ("lr", "fm", "deepfm", "mlp")


class About(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A run resumes only if all of this is unchanged."""

    model_version: int
    model: str
    train: Any  # fingerprints of the files. A change in them is named before what follows from it
    valid: Any
    plan: Plan
    schema: dict[str, Any]
    earlier_updates: dict[str, tuple[int, ...]] = field(default_factory=dict)  # see lineage.py

    def make_model(self) -> Model:
        return Model(self.model, Schema.from_json(self.schema), self.plan)

    def to_json(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])

    @staticmethod
    def from_json(saved: dict[str, Any] | None, run: str) -> "About":
        if not saved or "model_version" not in saved:
            raise InputError(f"{run} holds the tables of a function, not a built-in model: open it with shmps.load")
        if saved["model_version"] != VERSION or saved.get("model") not in MODELS:
            raise RunFolderError(f"{run} holds a model from a newer release: upgrade shmps")
        try:
            return msgspec.convert(saved, About)
        except msgspec.ValidationError as error:
            raise RunFolderError(f"{run} has a damaged description of its model: {error}") from None
