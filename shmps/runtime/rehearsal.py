"""`--dry-run`: any job goes as far as its launcher, which then only says what it would do."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_rehearsing = ContextVar("rehearsing", default=False)


class Rehearsed(BaseException):
    """It must get past the handlers on its way out. `settings` are resolved, and `needs` in bytes by purpose."""

    limits: Any = None  # of a job with a pool

    def __init__(self, settings: Any, about: Any, specs: Mapping[str, Any], needs: Mapping[str, int]) -> None:
        self.settings, self.about, self.specs, self.needs = settings, about, specs, needs


def is_on() -> bool:
    return _rehearsing.get()


@contextmanager
def rehearsing() -> Iterator[None]:
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)
