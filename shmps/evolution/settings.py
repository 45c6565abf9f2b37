"""The settings of an evolution strategy. `evolve`'s keywords and a TOML file's [evolve] keys are these fields."""

from typing import Annotated, Literal

from msgspec import Meta

from shmps.settings import Settings, count

MOST_POPULATION = 1_000_000
GENERATIONS = 100


class StrategySettings(Settings, frozen=True, kw_only=True):
    population: Annotated[int, count("Samples for each update.", 2, MOST_POPULATION)] = 64
    mirrored: Annotated[bool, Meta(description="Samples come in pairs, on opposite sides of the centre.")] = True
    stale: Annotated[
        Literal["shift", "drop"], Meta(description="What becomes of a sample that was drawn around an older centre.")
    ] = "shift"


class Limits(Settings, frozen=True, kw_only=True):
    """A resumed run may have other ones."""

    generations: Annotated[int, count(f"Stop after so many updates. {GENERATIONS} if no limit is given.", 0)] | None = (
        None
    )
    evaluations: Annotated[int, count("Stop after so many samples.", 0)] | None = None
    seconds: Annotated[float, Meta(gt=0, description="Stop after so long.")] | None = None
    target: (
        Annotated[float, Meta(ge=-1e308, description="Stop once a generation's mean reward is at least this.")] | None
    ) = None
    timeout: Annotated[float, Meta(gt=0, description="Seconds after which an evaluation fails.")] | None = None
    max_age: Annotated[int, count("Drop a sample once the centre has moved more than so many times.", 0)] | None = None
