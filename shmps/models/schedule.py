"""Each epoch's learning rate, what it trains, and when to stop.

All of it follows from the plan and the held-out losses so far, so every worker agrees and a resumed run does too.
A search goes on until the loss stalls. With `linear_first` there are two: the linear part's, then the whole model's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shmps.models.plan import Plan

MOST_EPOCHS = 100  # of a search
LEAST_GAIN = 5e-4  # of the loss; anything less counts against the patience
AMPLE_GAIN = 1e-2
SPEED_UP = 1.5
SLOW_DOWN = 0.5
GENTLE_END = (0.5, 0.25, 0.25)  # goes as far as one epoch, with less of the last batches' noise


class Epoch(NamedTuple):
    """`pace` multiplies the learning rate. An epoch is `judged` only if there are rows to judge it by.

    A refit trains on all rows, and its first epoch starts `afresh`. Its shuffles do not count the `discarded` epochs
    of a network that was given up, so that what is left is exactly the model lr.
    """

    pace: float
    judged: bool = False
    refit: bool = False
    afresh: bool = False
    linear_only: bool = False
    discarded: int = 0


class Search(NamedTuple):
    losses: Sequence[float]
    paces: list[float]  # of each epoch so far, and of the next
    ended: bool
    linear_only: bool

    @property
    def best(self) -> int:
        return self.losses.index(min(self.losses))

    def replay(self) -> list[Epoch]:
        paces = [*self.paces[: self.best], *(self.paces[self.best] * part for part in GENTLE_END)]
        return [Epoch(pace, refit=True, linear_only=self.linear_only) for pace in paces]


def plan_epoch(plan: Plan, number: int, losses: Sequence[float]) -> Epoch | None:
    """What to do after `number` epochs, of which those that were judged gave `losses`. None ends the training."""
    if plan.epochs is not None:
        pace = 2 * (plan.epochs - number) / (plan.epochs + 1)
        return Epoch(pace, judged=True) if number < plan.epochs else None
    if number < plan.warm_up:
        return Epoch(1.0, linear_only=plan.linear_first)
    searches = follow_searches(plan, losses)
    if not searches[-1].ended:
        return Epoch(searches[-1].paces[-1], judged=True, linear_only=searches[-1].linear_only)
    refit = [Epoch(1.0, refit=True, linear_only=plan.linear_first)] * plan.warm_up
    kept = worthwhile(plan, searches)
    refit += [epoch for search in kept for epoch in search.replay()]
    discarded = len(losses) - sum(len(search.losses) for search in kept)
    done = number - plan.warm_up - len(losses)
    return refit[done]._replace(afresh=done == 0, discarded=discarded) if plan.refit and done < len(refit) else None


def kept_epoch(plan: Plan, losses: Sequence[float]) -> tuple[int, bool]:
    """Which of the judged epochs gives the model, and whether that is the linear part alone."""
    if plan.epochs is not None:
        return losses.index(min(losses)), False
    *earlier, last = worthwhile(plan, [search for search in follow_searches(plan, losses) if search.losses])
    return sum(len(search.losses) for search in earlier) + last.best, last.linear_only


def worthwhile(plan: Plan, searches: list[Search]) -> list[Search]:
    """Leaves out a network whose gain on the held-out rows may be chance."""
    margin = plan.network.least_gain if plan.network else 0
    return searches if min(searches[-1].losses) < min(searches[0].losses) * (1 - margin) else searches[:1]


def follow_searches(plan: Plan, losses: Sequence[float]) -> list[Search]:
    searches = [follow_search(plan, losses, plan.linear_first)]
    if plan.linear_first and searches[0].ended:
        searches.append(follow_search(plan, losses[len(searches[0].losses) :], linear_only=False))
    return searches


def follow_search(plan: Plan, losses: Sequence[float], linear_only: bool) -> Search:
    """The pace drops when the loss stalls, and rises while it falls fast, as it does on nearly noiseless data.

    A network's never rises, since it could diverge.
    """
    grace, speed_up = (plan.network.grace, 1.0) if plan.network and not linear_only else (1, SPEED_UP)
    paces, stalled, best = [1.0], 0, math.inf
    for number, loss in enumerate(losses, 1):
        gain, best = best - loss, min(best, loss)
        stalled = 0 if number <= grace or gain > LEAST_GAIN * loss else stalled + 1
        ample = number > grace and gain > AMPLE_GAIN * loss
        paces.append(paces[-1] * (SLOW_DOWN if stalled else speed_up if ample else 1))
        if stalled == plan.patience or number == MOST_EPOCHS:
            return Search(losses[:number], paces, True, linear_only)
    return Search(losses, paces, False, linear_only)
