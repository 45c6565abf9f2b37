"""What `shmps launch --dry-run` prints."""

import msgspec
import psutil

from shmps.linux import SHARED_MEMORY, usable_cpus
from shmps.memory import shown_bytes
from shmps.runtime.budget import must_fit
from shmps.runtime.journal import kind_of
from shmps.runtime.pool.job import MEANINGLESS
from shmps.runtime.rehearsal import Rehearsed
from shmps.viewing.text import columns, printable

_MOST_TABLES = 20


def describe(job: Rehearsed) -> tuple[str, bool]:
    """Also gives whether the job fits."""
    settings, about, kind = job.settings, job.about or {}, kind_of(job.about)
    own = dict(about.get("plan") or about.get(kind) or {})
    own |= {f"network {name}": value for name, value in (own.pop("network", None) or {}).items()}
    own |= msgspec.structs.asdict(job.limits) if job.limits else {}
    unused = MEANINGLESS if job.limits else () if settings.hosts else ("exchange_every", "row_mean")
    tables = [
        (
            printable(name),
            spec.form.kind,
            str(spec.form.shape[spec.form.kind == "keyed" :]),
            type(spec.optimizer).__name__,
        )
        for name, spec in list(job.specs.items())[:_MOST_TABLES]
    ]
    free, needed = psutil.disk_usage(str(SHARED_MEMORY)).free, sum(job.needs.values())
    memory = [(purpose, shown_bytes(size)) for purpose, size in job.needs.items() if size]
    memory += [("in all", shown_bytes(needed)), (f"free in {SHARED_MEMORY}", shown_bytes(free))]
    memory += [("available memory", shown_bytes(psutil.virtual_memory().available))]
    fits = must_fit(job.needs) <= free
    verdict = "It fits." if needed <= free else "It fits, but not its copies." if fits else "It does not fit."
    grows = any(spec.form.kind == "keyed" for spec in job.specs.values())
    lines = [
        "settings",
        *columns(
            [
                (name, printable(str(value)))
                for name, value in msgspec.structs.asdict(settings).items()
                if value is not None and name not in unused
            ]
        ),
        *([kind, *columns([(name, str(value)) for name, value in own.items() if value is not None])] if own else []),
        f"processes{' on each host' * bool(settings.hosts)}",
        f"  a launcher, a scheduler, {settings.servers} server(s), and {settings.workers} worker(s) "
        f"of {settings.threads} thread(s), on {usable_cpus()} CPUs",
        f"tables ({len(job.specs)})",
        *columns(tables),
        "shared memory",
        *columns(memory),
        verdict + " Keyed tables grow beyond this as ids arrive." * grows,
    ]
    return "\n".join(lines), fits
