"""From the user's files to a trained model, in the launcher."""

import os
import sys
import time
from contextlib import ExitStack, closing
from typing import Any

import msgspec

import shmps
from shmps.checkpoints.folder import RunFolder
from shmps.data import KERNELS, Dataset, DataSettings, Schema, open_dataset, reopen_dataset
from shmps.data.files import expand
from shmps.data.opening import Caching
from shmps.errors import InputError
from shmps.kernels import Kernel, build
from shmps.models.about import About
from shmps.models.loop import fit
from shmps.models.model import MODELS, Model
from shmps.models.plan import choose_plan
from shmps.models.progress import Progress
from shmps.models.settings import TrainingSettings
from shmps.runtime.launcher import job_kernels
from shmps.settings import JobSettings


def train_model(training: TrainingSettings, data: DataSettings, job: JobSettings, **options: Any) -> "shmps.Result":
    """Train a built-in model, and tell how it goes on standard error."""
    started = time.perf_counter()
    job = job.resolved()
    if job.out:
        RunFolder(job.out).check_free(job.resume, job.overwrite)
    kernels: list[Kernel[Any, Any]] = [*KERNELS, *MODELS[training.model].kernels]
    # Reading the sample needs kernels already, and all are quicker to compile together. A typo need not wait for them.
    if all(os.path.exists(name) for path in training.train + training.valid for name in expand(path)):
        build(
            [*kernels, *job_kernels(MODELS[training.model].likely_tables(), job)],
            say=lambda line: print(line, file=sys.stderr),
        )
    with ExitStack() as stack:
        train, valid = open_files(stack, training, data, job)
        about = describe_run(training, job, train, valid)
        model = about.make_model()
        progress = stack.enter_context(closing(Progress(model.objective, train.rows)))
        progress.say("\n".join([*train.schema.describe(), introduce(about, job, train)]))
        result = shmps.launch(
            fit,
            model.tables(),
            args=(model, about.plan, train, valid),
            kernels=kernels,
            about=about.to_json(),
            on_event=progress,
            **options,
            **msgspec.structs.asdict(job),
        )
        progress.say(conclude(about, model, job, result.returns[0], time.perf_counter() - started))
    return result


def open_files(
    stack: ExitStack, training: TrainingSettings, data: DataSettings, job: JobSettings
) -> tuple[Dataset, Dataset | None]:
    caching: Caching = "use" if training.epochs == 1 else "fill"  # storing batches would slow a single pass
    train = stack.enter_context(open_training_files(training, data, job, caching))
    valid = reopen_dataset(training.valid, train.schema, caching=caching) if training.valid else None
    return train, valid and stack.enter_context(valid)


def open_training_files(training: TrainingSettings, data: DataSettings, job: JobSettings, caching: Caching) -> Dataset:
    """A model to start from brings its schema along, since its ids mean nothing under another."""
    if job.start_from is None:
        return open_dataset(training.train, data, caching=caching)
    run = str(job.start_from)
    earlier = About.from_json(shmps.load(run).about, run)
    schema = Schema.from_json(earlier.schema)
    if earlier.model != training.model:
        raise InputError(f"{run} holds the model {earlier.model}, not {training.model}")
    inferred = {"label": schema.label.name, "task": schema.label.task}
    for field in msgspec.structs.fields(data):
        given, saved = getattr(data, field.name), inferred.get(field.name, getattr(schema.settings, field.name))
        if given not in (field.default, saved):
            raise InputError(f"{field.name} is {given!r}, but {run} was trained with {saved!r}")
    return reopen_dataset(training.train, schema, caching=caching)


def describe_run(training: TrainingSettings, job: JobSettings, train: Dataset, valid: Dataset | None) -> About:
    plan = choose_plan(
        training,
        rows=train.rows,
        width=train.schema.width,
        workers=job.workers or 1,
        from_scratch=job.start_from is None,
    )
    return About(
        model=training.model,
        plan=plan,
        schema=train.schema.to_json(),
        train=train.fingerprint(),
        valid=valid.fingerprint() if valid else None,
    )


def introduce(about: About, job: JobSettings, train: Dataset) -> str:
    plan = about.plan
    workers = f"{plan.workers} {job.mode} worker{'s' * (plan.workers > 1)}"
    return (
        f"training {about.model} on about {train.rows:,} rows with {workers}: "
        f"batches of {plan.batch_size:,}, {plan.optimizer} at {plan.learning_rate:.3g}"
    )


def conclude(about: About, model: Model, job: JobSettings, losses: list[float], seconds: float) -> str:
    parts = []
    if losses:
        best, loss = about.plan.warm_up + losses.index(min(losses)) + 1, model.objective.describe(min(losses))
        kept = f"refitted on all rows as far as epoch {best}" if about.plan.refit else f"kept epoch {best}"
        parts.append(f"{kept}, the best on held-out rows ({loss})")
    parts.append(f"done in {seconds:.1f} s" + (f", saved in {job.out}" if job.out else ""))
    return "\n".join(parts)
