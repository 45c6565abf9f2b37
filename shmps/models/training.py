"""From the user's files to a trained model, in the launcher."""

import os
import sys
import time
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

import msgspec

import shmps
from shmps.checkpoints.folder import RunFolder
from shmps.data import KERNELS, Dataset, DataSettings, open_dataset, reopen_dataset
from shmps.data.files import expand
from shmps.kernels import build
from shmps.models.about import VERSION, About
from shmps.models.hosts import OnEachHost
from shmps.models.lineage import Earlier
from shmps.models.loop import fit
from shmps.models.model import Model, likely_needs
from shmps.models.plan import WIDE, choose_plan
from shmps.models.progress import Progress
from shmps.models.schedule import kept_epoch
from shmps.models.settings import TrainingSettings
from shmps.runtime.launcher import job_kernels
from shmps.settings import JobSettings

WEIGHED_PARTS = 4


def train_model(
    training: TrainingSettings, data: DataSettings, job: JobSettings, quiet: bool = False, **options: Any
) -> "shmps.Result":
    """Train a built-in model, and unless `quiet` tell how it goes on standard error."""
    started = time.perf_counter()
    job = job.resolved()
    if job.out:
        RunFolder(job.out).check_free(job.resume, job.overwrite)
    training, earlier = settle(training, job)

    def say(line: str) -> None:
        if not quiet:
            print(line, file=sys.stderr)

    # Reading the sample needs kernels already, and all are quicker to compile together. A typo need not wait for them.
    if all(name == "-" or os.path.exists(name) for path in training.train + training.valid for name in expand(path)):
        tables, kernels = likely_needs()
        build([*KERNELS, *kernels, *job_kernels(tables, job)], say=say)
    with ExitStack() as stack:
        train, valid = open_files(stack, training, data, earlier)
        about = describe_run(training, job, train, valid, earlier)
        model = about.make_model()
        progress = stack.enter_context(closing(Progress(model.objective, train.rows, quiet)))
        skipped = [*train.report_skipped(), *(valid.report_skipped() if valid else ())]
        progress.say("\n".join([*train.schema.describe(), *skipped, introduce(about, job, train)]))
        if job.hosts:
            options["_open_payload"] = OnEachHost.of(training, about, job.mode)
        result = shmps.launch(
            fit,
            model.tables(),
            args=(model, train, valid, about.earlier_updates, job.mode),
            kernels=[*KERNELS, *model.kernels],
            about=about.to_json(),
            on_event=progress,
            **options,
            **msgspec.structs.asdict(job),
        )
        progress.say(conclude(about, model, job, result.returns[0], time.perf_counter() - started))
    return result


def settle(training: TrainingSettings, job: JobSettings) -> tuple[TrainingSettings, Earlier | None]:
    """The settings, with what they leave to the run that this one starts from; and that run."""
    earlier = None
    if job.start_from:
        resumes = job.resume and job.out and RunFolder(job.out).numbers()
        deleted = resumes and not os.path.exists(job.start_from)
        earlier = Earlier.recall(str(job.out)) if deleted else Earlier.read(str(job.start_from))
    training = earlier.complete(training) if earlier else training
    training.check_model()
    return training, earlier


def open_files(
    stack: ExitStack, training: TrainingSettings, data: DataSettings, earlier: Earlier | None
) -> tuple[Dataset, Dataset | None]:
    caching = training.caching
    if earlier:
        train = reopen_dataset(training.train, earlier.schema(data), caching=caching)
    else:
        # A curve for each of so many numbers would multiply the size of a perceptron's first layer.
        train = open_dataset(training.train, data, caching=caching, scale_from=WIDE if training.model == "mlp" else 0)
    stack.enter_context(train)
    valid = reopen_dataset(training.valid, train.schema, caching=caching) if training.valid else None
    return train, valid and stack.enter_context(valid)


def describe_run(
    training: TrainingSettings, job: JobSettings, train: Dataset, valid: Dataset | None, earlier: Earlier | None
) -> About:
    label = train.schema.label
    plan = choose_plan(
        training,
        rows=train.rows,
        width=train.schema.width,
        workers=job.all_workers,
        from_scratch=earlier is None,
        has_network=earlier is not None and earlier.has_network,
        seed=job.seed,
        positives=label.mean if label.task == "binary" else None,
        mean_weight=estimate_mean_weight(train),
    )
    return About(
        model_version=VERSION,
        model=training.model or "lr",
        earlier_updates=earlier.updates if earlier else {},
        plan=plan,
        schema=train.schema.to_json(),
        train=train.fingerprint(),
        valid=valid.fingerprint() if valid else None,
    )


def estimate_mean_weight(train: Dataset) -> float:
    """From a batch in each of several parts of the files. Only its order of magnitude matters."""
    if not train.schema.weight:
        return 1.0
    firsts = (batch for part in range(WEIGHED_PARTS) for batch in islice(train.batches(part, WEIGHED_PARTS), 1))
    means = [float(batch.weights.mean(dtype="f8")) if len(batch.weights) else 1.0 for batch in firsts]
    return sum(means) / len(means) if any(means) else 1.0


def introduce(about: About, job: JobSettings, train: Dataset) -> str:
    plan = about.plan
    workers = f"{plan.workers} {job.mode} worker{'s' * (plan.workers > 1)}"
    workers += f" on {job.hosts} hosts" * bool(job.hosts)
    shape, batch_size = "", plan.batch_size
    if network := plan.network:
        parts = [f"{network.width} factors"] * (about.model != "mlp")
        parts += [f"layers of {', '.join(map(str, network.hidden))}"] * bool(network.hidden)
        shape, batch_size = f" ({'; '.join(parts)})", network.batch_size
    return (
        f"training {about.model}{shape} on about {train.rows:,} rows with {workers}: "
        f"batches of {batch_size:,}, {plan.optimizer} at {plan.learning_rate:.3g}"
    )


def conclude(about: About, model: Model, job: JobSettings, losses: list[float], seconds: float) -> str:
    parts = []
    if losses:
        index, linear_only = kept_epoch(about.plan, losses)
        best, loss = about.plan.warm_up + index + 1, model.objective.describe(losses[index])
        parts += [
            f"{about.model} did no better on held-out rows than its linear part, which is kept alone"
        ] * linear_only
        kept = f"refitted on all rows as far as epoch {best}" if about.plan.refit else f"kept epoch {best}"
        parts.append(f"{kept}, the best on held-out rows ({loss})")
    parts.append(f"done in {seconds:.1f} s" + (f", saved in {job.out}" if job.out else ""))
    return "\n".join(parts)
