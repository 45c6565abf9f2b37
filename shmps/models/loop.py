"""What each worker does, whatever the model.

`worker.state` holds all that a resumed run needs, and is up to date whenever the worker steps or asks for a checkpoint:

    epoch       how many have ended             position    in this worker's part of the epoch; None at its start
    losses      of the epochs that were judged  rows, loss  this worker's sums in the epoch
    weight      of those rows                   pushes      how many batches they were
"""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import shmps
from shmps.data import Batch, Dataset, Feed
from shmps.models.curves import Curves, as_facts
from shmps.models.divergence import divergence
from shmps.models.model import Model
from shmps.models.schedule import Epoch, plan_epoch
from shmps.tables.records import AGE_MASK

SECONDS_BETWEEN_LOGS = 0.2
SAMPLED_BATCHES, MOST_JUDGED_ROWS = 16, 1 << 14  # for the curves: one batch in so many, and so much of each

Updates = Mapping[str, Sequence[int]]  # of each keyed table in the earlier runs, the latest first


def fit(
    worker: "shmps.Worker", model: Model, train: Dataset, valid: Dataset | None, earlier_updates: Updates, mode: str
) -> list[float]:
    """Train until the schedule ends, and give the held-out loss of each epoch that was judged."""
    if not worker.state:
        worker.state.update(epoch=0, losses=[], position=None, rows=0, loss=0.0)
    worker.state.setdefault("weight", worker.state["rows"])
    worker.state.setdefault("pushes", 0)
    loop = Loop(worker, model, train, valid, earlier_updates, mode)
    while epoch := plan_epoch(model.plan, worker.state["epoch"], worker.state["losses"]):
        loop.run(epoch)
    return list(worker.state["losses"])


class Loop:
    def __init__(
        self,
        worker: "shmps.Worker",
        model: Model,
        train: Dataset,
        valid: Dataset | None,
        earlier_updates: Updates,
        mode: str,
    ) -> None:
        self.worker, self.model, self.plan, self.train, self.valid = worker, model, model.plan, train, valid
        self.earlier_updates, self.synchronous = earlier_updates, mode == "sync"
        self.feeds: dict[tuple[float, int], Feed] = {}

    def run(self, epoch: Epoch) -> None:
        worker, state = self.worker, self.worker.state
        feed = self.feed(0.0 if epoch.refit else self.plan.holdout, self.plan.share(epoch.linear_only))
        if epoch.afresh and state["position"] is None:
            self.forget()
        self.model.set_pace(worker, epoch.pace)
        started, rows_before = time.perf_counter(), state["rows"]
        judged = epoch.judged and (self.valid is not None or self.plan.holdout > 0)
        self.curves = Curves(self.model.objective)
        self.learn(feed, epoch, sampling=epoch.judged and not judged)
        worker.barrier()
        speed = (state["rows"] - rows_before) / (time.perf_counter() - started)
        if state["epoch"] == 0 and self.plan.max_idle:
            self.drop_idle_ids(self.plan.max_idle)
        held_out = self.judge(self.held_out(feed) if judged else (), epoch.linear_only)
        sums = worker.gather((state["rows"], state["weight"], state["loss"], speed, *held_out, self.curves.counts))
        *totals, counts = map(sum, zip(*sums, strict=True))
        self.note_curves(counts, judged, totals[-1] / (totals[-2] or 1))
        self.end_epoch(epoch._replace(judged=judged), *totals)

    def note_curves(self, counts: Any, held_out: bool, loss: float) -> None:
        """Of held-out rows, only while their loss improves. Without any, of the training rows."""
        state = self.worker.state
        if self.worker.rank == 0 and counts.any() and all(loss < earlier for earlier in state["losses"]):
            self.worker._note("curves", epoch=state["epoch"] + 1, held_out=held_out, **as_facts(counts))

    def feed(self, holdout: float, share: int) -> Feed:
        if (holdout, share) not in self.feeds:
            rank, count, seed = self.worker.rank, self.worker.count, self.worker.seed
            self.feeds = {
                (holdout, share): Feed(self.train, rank=rank, count=count, batch_size=share, seed=seed, holdout=holdout)
            }
        return self.feeds[holdout, share]

    def forget(self) -> None:
        for name in self.model.keyed_tables():
            self.worker.shrink(name, idle=0)
        for name, weights in self.model.first_dense_weights().items():
            self.worker.set(name, weights)
        self.worker.step(weight=0)
        self.worker.barrier()

    def drop_idle_ids(self, runs: int) -> None:
        """After the first epoch, which has seen all of this run's ids, and before any epoch can be kept as the best."""
        pushes = self.worker.gather(self.worker.state["pushes"])
        updates = max(pushes) if self.synchronous else sum(pushes)
        for name, earlier in self.earlier_updates.items() if self.worker.rank == 0 else ():
            self.worker.shrink(name, idle=min(updates + sum(earlier[: runs - 1]), AGE_MASK))
        self.worker.barrier()

    def learn(self, feed: Feed, epoch: Epoch, sampling: bool) -> None:
        worker, state = self.worker, self.worker.state
        next_log = time.monotonic() + SECONDS_BETWEEN_LOGS
        for batch, position in feed.batches(state["epoch"] - epoch.discarded, state["position"]):
            curves = self.curves if sampling and not state["pushes"] % SAMPLED_BATCHES else None
            state["loss"] += self.model.learn(worker, batch, epoch.linear_only, curves)
            state["rows"] += batch.rows
            state["weight"] += self.model.objective.weigh(batch)
            state["pushes"] += 1
            state["position"] = position
            worker.step()
            if time.monotonic() > next_log and state["weight"]:
                worker.log(epoch=state["epoch"] + 1, rows=state["rows"], loss=state["loss"] / state["weight"])
                next_log = time.monotonic() + SECONDS_BETWEEN_LOGS

    def held_out(self, feed: Feed) -> Iterable[Batch]:
        return feed.held_out() if self.valid is None else self.valid.batches(self.worker.rank, self.worker.count)

    def judge(self, batches: Iterable[Batch], linear_only: bool) -> tuple[float, float]:
        objective, weight, loss = self.model.objective, 0.0, 0.0
        for batch in batches:
            scores = self.model.score(self.worker.lookup, batch, linear_only)
            self.curves.add(scores, batch, MOST_JUDGED_ROWS)
            weight += objective.weigh(batch)
            loss += objective.differentiate(scores, batch.labels, batch.weights)
        return weight, loss

    def end_epoch(
        self, epoch: Epoch, rows: int, weight: float, loss: float, speed: float, held_weight: float, held_loss: float
    ) -> None:
        """Given the sums over all workers, so that each of them decides the same."""
        worker, state = self.worker, self.worker.state
        if not math.isfinite(held_loss):
            raise divergence(self.plan, "the held-out loss is no longer finite")
        state.update(epoch=state["epoch"] + 1, position=None, rows=0, weight=0.0, pushes=0, loss=0.0)
        report = {"loss": loss / (weight or 1), "refit": int(epoch.refit), "linear_only": int(epoch.linear_only)}
        if held_weight:
            report["held_out_loss"] = held_loss / held_weight
        if worker.rank == 0:
            worker.log(epoch=state["epoch"], rows=rows, rows_a_second=speed, **report)
        if epoch.judged:
            score = report.get("held_out_loss", report["loss"])  # a handful of rows may leave none to hold out
            best = all(score < earlier for earlier in state["losses"])
            state["losses"] = [*state["losses"], score]
            if best and not self.plan.refit:
                worker.checkpoint(score=score)
            elif self.plan.refit and epoch.linear_only and not self.coming().linear_only:
                worker.checkpoint()  # a good model to keep, should the network diverge

    def coming(self) -> Epoch:
        return plan_epoch(self.plan, self.worker.state["epoch"], self.worker.state["losses"]) or Epoch(0.0)
