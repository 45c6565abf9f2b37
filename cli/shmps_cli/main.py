"""The `shmps` command. Each subcommand imports what it needs, so that `--help` and mistakes are answered at once."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import click

from shmps import config
from shmps.errors import InputError, ShmpsError
from shmps_cli.options import LaunchCommand


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="shmps")
def commands() -> None:
    """A shared-memory parameter server for one multi-core host."""


@commands.command(cls=LaunchCommand)
@click.argument("job", required=False, metavar="[JOB.toml | FILE.py:FUNCTION]")
@click.option("--dry-run", is_flag=True, help="Print the resolved settings, the processes and the memory, and stop.")
def launch(job: str | None, dry_run: bool, **flags: Any) -> None:
    """Train a built-in model, or run your own function in each worker.

    \b
    shmps launch --train clicks.csv --label clicked --out run
    shmps launch job.toml --workers 4
    shmps launch job.py:train --workers 4

    A TOML file has the flags as keys, and flags override it. An [evolve] or [federate] section runs that job.
    """
    if not dry_run:
        run_job(job, read_job(job) | flags, needs_out=True)
        return
    from shmps.runtime.rehearsal import Rehearsed, rehearsing
    from shmps.viewing.dry_run import describe

    try:
        with rehearsing():
            run_job(job, read_job(job) | flags, needs_out=False)
    except Rehearsed as rehearsed:
        text, fits = describe(rehearsed)
        click.echo(text)
        sys.exit(not fits)


def run_job(job: str | None, settings: dict[str, Any], needs_out: bool) -> None:
    if kinds := sorted(settings.keys() & config.SECTIONS):
        from shmps.sections import launch_section

        launch_section(kinds[0], settings)
    elif "function" in settings:
        config.launch_function(**settings)
    elif "tables" in settings:
        raise InputError(f'{job} has tables, so it needs function = "FILE.py:FUNCTION" above them')
    elif needs_out and settings.get("train") and "out" not in settings:
        raise InputError("the model needs a folder to be saved in: give --out RUN")
    else:
        config.launch_training(settings, wants_weights=False)


@commands.command()
@click.argument("run")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--skip-bad-rows", is_flag=True, help="Go on past malformed rows, and count them.")
def predict(run: str, files: tuple[str, ...], skip_bad_rows: bool) -> None:
    """Print one prediction for each row, in order.

    It is the probability of the positive class, the value for a regression, or the class. FILE need not have the label.
    """
    from shmps.models.prediction import Predictor

    with standard_output("predictions") as output:
        Predictor(run, skip_bad_rows=skip_bad_rows).write(files, output)


@commands.command()
@click.argument("run")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--column", required=True, help="The column whose values to look up.")
def embed(run: str, files: tuple[str, ...], column: str) -> None:
    """Print the learned embedding of each row's value in one column, in order.

    A value that the model does not know gives zeros. FILE needs no other column.
    """
    from shmps.models.embedding import write_embeddings
    from shmps.models.prediction import Predictor

    with standard_output("embeddings") as output:
        write_embeddings(Predictor(run), column, files, output)


@contextmanager
def standard_output(what: str) -> Iterator[IO[bytes]]:
    """Ends quietly when the reader has gone, as `head` does."""
    try:
        yield sys.stdout.buffer
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
        if isinstance(error, BrokenPipeError):
            sys.exit(128 + signal.SIGPIPE)
        raise ShmpsError(f"cannot write the {what}: {error}") from None


@commands.command()
@click.argument("run")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--skip-bad-rows", is_flag=True, help="Leave malformed rows out, and count them.")
def evaluate(run: str, files: tuple[str, ...], as_json: bool, skip_bad_rows: bool) -> None:
    """Print how well a model predicts the labels of a file."""
    import json

    from shmps.models.prediction import Predictor

    report = Predictor(run, skip_bad_rows=skip_bad_rows).evaluate(files)
    if as_json:
        click.echo(json.dumps(report))
        return
    for key, value in report.items():
        name = key.upper() if key in ("auc", "rmse", "mae") else key.replace("_", " ")
        shown = (
            "undefined: the rows are of one class" if value is None else f"{value:{',' if key == 'rows' else '.6g'}}"
        )
        click.echo(f"{name:<9} {shown}")


@commands.command()
@click.argument("run")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect(run: str, as_json: bool) -> None:
    """Show a run's tables and checkpoints, and check its files."""
    import json

    from shmps.checkpoints import inspection

    report = inspection.inspect(run)
    click.echo(json.dumps(report) if as_json else inspection.as_text(report))
    if faults := [each["fault"] for each in report["checkpoints"] if each["fault"]]:
        raise ShmpsError(faults[0])


@commands.command()
@click.argument("run")
@click.option("--out", required=True, metavar="FILE", help="The safetensors file to write.")
def export(run: str, out: str) -> None:
    """Write a run's weights alone as one safetensors file.

    Each table is the tensor NAME. A keyed table's ids are NAME.ids.
    """
    from shmps.checkpoints import exporting

    shapes = exporting.export(run, out)
    click.echo(f"wrote {out}: {', '.join(f'{name} {shape}' for name, shape in shapes.items())}", err=True)


@commands.command()
@click.argument("run", required=False)
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list; with --watch, one on each line.")
def status(run: str | None, watch: bool, as_json: bool) -> None:
    """Show your running jobs, or the one in RUN."""
    import json
    import time

    from shmps.viewing.status import as_text, gather

    while True:
        jobs = gather(run)
        if watch and not as_json:
            click.clear()
        click.echo(json.dumps(jobs) if as_json else as_text(jobs))
        if not watch:
            return
        time.sleep(1)


@commands.command()
@click.argument("run")
@click.option("--out", required=True, metavar="PAGE.html", help="The page to write.")
def report(run: str, out: str) -> None:
    """Write one self-contained page with plots of a run, which may still be going."""
    from shmps.viewing.report import write

    write(run, out)
    click.echo(f"wrote {out}", err=True)


@commands.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1)
def clean(runs: tuple[str, ...]) -> None:
    """Free the shared memory that your dead jobs left, and remove half-written checkpoints from each RUN."""
    from shmps.checkpoints.folder import RunFolder
    from shmps.memory import shown_bytes
    from shmps.segments import sweep

    lines = [f"freed {shown_bytes(size)} of shared memory from job {job}" for job, size in sweep().items()]
    lines += [
        f"removed what was left of checkpoint {number} of {run}" for run in runs for number in RunFolder(run).clean()
    ]
    click.echo("\n".join(lines) or "there was nothing to remove")


@commands.group()
def cache() -> None:
    """Show or empty the cache of compiled kernels and encoded data."""


@cache.command("list")
def list_cache() -> None:
    """Show what the cache holds, the most recently used first."""
    from shmps.cache import reports

    click.echo("\n".join(reports.listing()))


@cache.command("clear")
def clear_cache() -> None:
    """Remove every entry that no running job is using."""
    from shmps.cache import reports

    click.echo(reports.clear())


@cache.command("explain", cls=LaunchCommand)
@click.argument("job", required=False, metavar="[JOB.toml | FILE.py:FUNCTION]")
def explain_cache(job: str | None, **flags: Any) -> None:
    """Say what `launch` with these arguments would find in the cache, and why the rest would miss."""
    click.echo("\n".join(config.explain_cache(**read_job(job) | flags)))


def read_job(job: str | None) -> dict[str, Any]:
    return {} if job is None else config.read_toml(job) if job.lower().endswith(".toml") else {"function": job}


def main() -> None:
    """An error that shmps raises on purpose is one line. Any other is a bug, and keeps its traceback."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin while the workers start
    gc.set_threshold(100_000)  # most of what this process makes is modules, which are never garbage
    atexit.register(gc.freeze)
    try:
        sys.exit(commands.main(prog_name="shmps", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        fail(error.format_message(), error.exit_code)
    except ShmpsError as error:
        fail(str(error), 1)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)


def fail(message: str, status: int) -> None:
    click.echo(f"shmps: error: {message}", err=True)
    sys.exit(status)
