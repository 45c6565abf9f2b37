"""What a run takes over from the one that it starts from."""

from typing import NamedTuple

from msgspec.structs import fields, replace

from shmps.checkpoints.folder import RunFolder
from shmps.data import DataSettings, Schema
from shmps.errors import InputError
from shmps.models.about import About
from shmps.models.networks import EMBEDDINGS
from shmps.models.settings import MOST_IDLE_RUNS, TrainingSettings


class Earlier(NamedTuple):
    run: str
    about: About
    updates: dict[str, tuple[int, ...]]  # how many each keyed table had in every run of the chain, the latest first
    has_network: bool

    @staticmethod
    def read(run: str) -> "Earlier":
        manifest = RunFolder(run).model().manifest
        about, tables = About.from_json(manifest["job"]["about"], run), manifest["tables"]
        updates = {
            name: (table["updates"] - table["origin"], *about.earlier_updates.get(name, ()))[:MOST_IDLE_RUNS]
            for name, table in tables.items()
            if table["kind"] == "keyed"
        }
        return Earlier(run, about, updates, EMBEDDINGS in tables and tables[EMBEDDINGS]["rows"] > 0)

    @staticmethod
    def recall(run: str) -> "Earlier":
        """What this run itself remembers of the one that it started from."""
        about = About.from_json(RunFolder(run).model().manifest["job"]["about"], run)
        return Earlier(run, about, about.earlier_updates, not about.plan.linear_first)

    def complete(self, training: TrainingSettings) -> TrainingSettings:
        """The model and its shape cannot change."""
        model, network = self.about.model, self.about.plan.network
        if training.model not in (None, model):
            raise InputError(f"{self.run} holds the model {model}, not {training.model}")
        factors = network.width if network and model != "mlp" else None
        hidden = tuple(map(str, network.hidden)) if network else ()
        self._check("factors", training.factors or factors, factors)
        self._check("hidden", training.hidden or hidden, hidden)
        return replace(training, model=model, factors=factors, hidden=hidden)

    def schema(self, data: DataSettings) -> Schema:
        """A model's ids mean nothing under another. Rows may be weighed or skipped in a new way."""
        schema = Schema.from_json(self.about.schema)
        settings = replace(
            schema.settings,
            weight=data.weight or schema.settings.weight,
            skip_bad_rows=data.skip_bad_rows or schema.settings.skip_bad_rows,
        )
        schema = replace(schema, settings=settings, weight=data.weight or schema.weight)
        inferred = {"label": schema.label.name, "task": schema.label.task}
        for field in fields(data):
            if (given := getattr(data, field.name)) != field.default:
                self._check(field.name, given, inferred.get(field.name, getattr(schema.settings, field.name)))
        return schema

    def _check(self, name: str, given: object, saved: object) -> None:
        if given != saved:
            raise InputError(f"{name} is {given!r}, but {self.run} was trained with {saved!r}")
