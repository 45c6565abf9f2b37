"""Each epoch's learning rate, and when to stop.

All of it follows from the plan and the held-out losses so far, so every worker agrees and a resumed run does too.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shmps.models.plan import Plan

MOST_EPOCHS = 100
LEAST_GAIN = 5e-4  # of the loss; anything less counts against the patience
AMPLE_GAIN = 1e-2
SPEED_UP = 1.5
SLOW_DOWN = 0.5
GENTLE_END = (0.5, 0.25, 0.25)  # goes as far as one epoch, with less of the last batches' noise


class Epoch(NamedTuple):
    """`pace` multiplies the learning rate. An epoch is `judged` only if there are rows to judge it by.

    A refit trains on all rows, and its first epoch starts `afresh`.
    """

    pace: float
    judged: bool = False
    refit: bool = False
    afresh: bool = False


def plan_epoch(plan: Plan, number: int, losses: Sequence[float]) -> Epoch | None:
    """What to do after `number` epochs, of which those that were judged gave `losses`. None ends the training."""
    if plan.epochs is not None:
        pace = 2 * (plan.epochs - number) / (plan.epochs + 1)
        return Epoch(pace, judged=True) if number < plan.epochs else None
    if number < plan.warm_up:
        return Epoch(1.0)
    paces, stalled = follow_search(losses)
    if stalled < plan.patience and len(losses) < MOST_EPOCHS:
        return Epoch(paces[-1], judged=True)
    best = losses.index(min(losses))
    refit = [*[1.0] * plan.warm_up, *paces[:best], *(paces[best] * part for part in GENTLE_END)]
    done = number - plan.warm_up - len(losses)
    return Epoch(refit[done], refit=True, afresh=done == 0) if plan.refit and done < len(refit) else None


def follow_search(losses: Sequence[float]) -> tuple[list[float], int]:
    """The pace of each epoch so far and of the next, and how many of the latest epochs gained nothing.

    The pace rises while the loss falls fast, as it does on nearly noiseless data, and drops when the loss stalls.
    """
    paces, stalled = [1.0], 0
    for number, loss in enumerate(losses):
        if number == 0:
            paces.append(1.0)
            continue
        gain = min(losses[:number]) - loss
        stalled = 0 if gain > LEAST_GAIN * loss else stalled + 1
        paces.append(paces[-1] * (SLOW_DOWN if stalled else SPEED_UP if gain > AMPLE_GAIN * loss else 1))
    return paces, stalled
