"""What each worker does, whatever the model.

`worker.state` holds all that a resumed run needs, and is up to date whenever the worker steps or asks for a checkpoint:

    epoch       how many have ended             position    in this worker's part of the epoch; None at its start
    losses      of the epochs that were judged  rows, loss  this worker's sums in the epoch
"""

import time
from collections.abc import Iterable

import shmps
from shmps.data import Batch, Dataset, Feed
from shmps.models.model import Model
from shmps.models.plan import Plan
from shmps.models.schedule import Epoch, plan_epoch

SECONDS_BETWEEN_LOGS = 0.2


def fit(worker: "shmps.Worker", model: Model, plan: Plan, train: Dataset, valid: Dataset | None) -> list[float]:
    """Train until the schedule ends, and give the held-out loss of each epoch that was judged."""
    if not worker.state:
        worker.state.update(epoch=0, losses=[], position=None, rows=0, loss=0.0)
    loop = Loop(worker, model, plan, train, valid)
    while epoch := plan_epoch(plan, worker.state["epoch"], worker.state["losses"]):
        loop.run(epoch)
    return list(worker.state["losses"])


class Loop:
    def __init__(self, worker: "shmps.Worker", model: Model, plan: Plan, train: Dataset, valid: Dataset | None) -> None:
        self.worker, self.model, self.plan, self.train, self.valid = worker, model, plan, train, valid
        self.feeds: dict[float, Feed] = {}

    def run(self, epoch: Epoch) -> None:
        worker, state = self.worker, self.worker.state
        feed = self.feed(holdout=0.0 if epoch.refit else self.plan.holdout)
        if epoch.afresh and state["position"] is None:
            self.forget()
        self.model.set_pace(worker, epoch.pace)
        started, rows_before = time.perf_counter(), state["rows"]
        self.learn(feed)
        worker.barrier()
        speed = (state["rows"] - rows_before) / (time.perf_counter() - started)
        judged = epoch.judged and (self.valid is not None or self.plan.holdout > 0)
        held_out = self.judge(self.held_out(feed) if judged else ())
        sums = worker.gather((state["rows"], state["loss"], speed, *held_out))
        self.end_epoch(judged, epoch.refit, *map(sum, zip(*sums, strict=True)))

    def feed(self, holdout: float) -> Feed:
        if holdout not in self.feeds:
            rank, count, seed = self.worker.rank, self.worker.count, self.worker.seed
            feed = Feed(self.train, rank=rank, count=count, batch_size=self.plan.share, seed=seed, holdout=holdout)
            self.feeds[holdout] = feed
        return self.feeds[holdout]

    def forget(self) -> None:
        for name in self.model.tables():
            self.worker.shrink(name, idle=0)
        self.worker.step(weight=0)
        self.worker.barrier()

    def learn(self, feed: Feed) -> None:
        worker, state = self.worker, self.worker.state
        next_log = time.monotonic() + SECONDS_BETWEEN_LOGS
        for batch, position in feed.batches(state["epoch"], state["position"]):
            state["loss"] += self.model.learn(worker, batch)
            state["rows"] += batch.rows
            state["position"] = position
            worker.step()
            if time.monotonic() > next_log and state["rows"]:
                worker.log(epoch=state["epoch"] + 1, rows=state["rows"], loss=state["loss"] / state["rows"])
                next_log = time.monotonic() + SECONDS_BETWEEN_LOGS

    def held_out(self, feed: Feed) -> Iterable[Batch]:
        return feed.held_out() if self.valid is None else self.valid.batches(self.worker.rank, self.worker.count)

    def judge(self, batches: Iterable[Batch]) -> tuple[int, float]:
        rows, loss = 0, 0.0
        for batch in batches:
            rows += batch.rows
            loss += self.model.objective.differentiate(self.model.score(self.worker.lookup, batch), batch.labels)
        return rows, loss

    def end_epoch(
        self, judged: bool, refit: bool, rows: int, loss: float, speed: float, held_out_rows: int, held_out_loss: float
    ) -> None:
        """Given the sums over all workers, so that each of them decides the same."""
        worker, state = self.worker, self.worker.state
        state.update(epoch=state["epoch"] + 1, position=None, rows=0, loss=0.0)
        report = {"loss": loss / max(rows, 1)}
        if held_out_rows:
            report["held_out_loss"] = held_out_loss / held_out_rows
        if worker.rank == 0:
            worker.log(epoch=state["epoch"], rows=rows, rows_a_second=speed, refit=int(refit), **report)
        if judged:
            score = report.get("held_out_loss", report["loss"])  # a handful of rows may leave none to hold out
            best = all(score < earlier for earlier in state["losses"])
            state["losses"] = [*state["losses"], score]
            if best and not self.plan.refit:
                worker.checkpoint(score=score)
