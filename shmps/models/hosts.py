"""A built-in model on several hosts: each of them opens the files for itself."""

import os
from contextlib import ExitStack
from typing import NamedTuple

from shmps.data import Dataset, Schema, reopen_dataset
from shmps.data.files import expand, is_stream
from shmps.data.opening import Caching
from shmps.errors import InputError
from shmps.models.about import About
from shmps.models.loop import fit
from shmps.models.settings import TrainingSettings
from shmps.runtime.payload import Payload


class OnEachHost(NamedTuple):
    about: About
    mode: str
    train: list[str]
    valid: list[str]
    caching: Caching

    @classmethod
    def of(cls, training: TrainingSettings, about: About, mode: str) -> "OnEachHost":
        train, valid = ([name for path in paths for name in expand(path)] for paths in (training.train, training.valid))
        if any(map(is_stream, train + valid)):
            raise InputError("other hosts cannot read a pipe: give files that all nodes see")
        return cls(about, mode, list(map(os.path.abspath, train)), list(map(os.path.abspath, valid)), training.caching)

    def __call__(self, stack: ExitStack) -> Payload:
        train, valid = self._open(stack, self.train, self.about.train), self._open(stack, self.valid, self.about.valid)
        return Payload(fit, (self.about.make_model(), train, valid, self.about.earlier_updates, self.mode))

    def _open(self, stack: ExitStack, names: list[str], fingerprint: str) -> Dataset | None:
        if not names:
            return None
        dataset = stack.enter_context(reopen_dataset(names, Schema.from_json(self.about.schema), caching=self.caching))
        if dataset.fingerprint() != fingerprint:
            raise InputError(f"{names[0]}{' or a file after it' * (len(names) > 1)} differs from the launcher's")
        return dataset
