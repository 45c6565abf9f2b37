"""What training a built-in model would find in the cache."""

from contextlib import ExitStack

from shmps.cache.entries import Entry
from shmps.cache.reports import verdict
from shmps.data import KERNELS, DataSettings, Feed
from shmps.models.settings import TrainingSettings
from shmps.models.training import describe_run, open_files, settle
from shmps.runtime.built import explain_build
from shmps.runtime.launcher import job_kernels
from shmps.settings import JobSettings


def explain_training(training: TrainingSettings, data: DataSettings, job: JobSettings) -> list[str]:
    with ExitStack() as stack:
        training, earlier = settle(training, job)
        train, valid = open_files(stack, training, data, earlier)
        about = describe_run(training, job, train, valid, earlier)
        model, plan = about.make_model(), about.plan
        feed = Feed(train, rank=0, count=plan.workers, batch_size=plan.share(plan.linear_first), holdout=plan.holdout)
        wanted: list[tuple[Entry | None, list[str]]] = [*train.consulted, feed.wanted()]
        wanted += [*valid.consulted, valid.wanted()] if valid else []
        lines = explain_build(model.tables(), [*KERNELS, *model.kernels, *job_kernels(model.tables(), job)])
        for entry, parts in wanted:
            assert entry
            lines.append(verdict(entry, len(parts), sum(entry.read(part) is not None for part in parts)))
    return lines + ["a job of one epoch stores no text or batches"] * (training.epochs == 1)
