"""The built job: its compiled kernels and the layout of its tables, as the cache knows them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from shmps.cache import folder
from shmps.cache.entries import MANIFEST, Entry, digest_of
from shmps.kernels import Kernel, build
from shmps.kernels.fingerprint import toolchain
from shmps.kernels.loader import CODE
from shmps.tables.handles import kernels_for
from shmps.tables.specs import TableSpec

Kernels = Sequence[Kernel[Any, Any]]


def _sources(kernels: Kernels) -> dict[str, str]:
    return {kernel.name.removeprefix("shmps.").removesuffix("()"): kernel.digest for kernel in kernels}


def job_entry(specs: Mapping[str, TableSpec], kernels: Kernels) -> Entry:
    """Rates, seeds and first values are in no key, since no kernel or layout depends on them."""
    own = {name: kernels_for(spec) for name, spec in specs.items()}
    tables = {name: {**spec.form._asdict(), "kernel": _sources(own[name])} for name, spec in specs.items()}
    of_tables = {kernel.name for each in own.values() for kernel in each}
    others = _sources([kernel for kernel in kernels if kernel.name not in of_tables])
    title = ", ".join(list(specs)[:4]) + f" and {len(specs) - 4} more" * (len(specs) > 4)
    return Entry("job", {**toolchain(), "table": tables, "kernel": others}, title or "no tables")


@contextmanager
def built(specs: Mapping[str, TableSpec], kernels: Kernels, say: Callable[[str], None]) -> Iterator[None]:
    """Restores or compiles the kernels, writes the manifest last, and keeps all of it from eviction meanwhile."""
    folder.size_cap()  # refuses a bad one now, and not in a worker
    build(kernels, say)
    with ExitStack() as stack:
        if folder.is_on():
            for kernel in dict.fromkeys(kernels):
                kernel.store(stack.enter_context(kernel.cache_entry()))
            job = stack.enter_context(job_entry(specs, kernels))
            hashes = {name: digest_of([toolchain(), table]) for name, table in job.inputs["table"].items()}
            job.write_manifest(hash=digest_of(job.inputs), tables=hashes)
        folder.tell_trouble(say)
        yield


def explain_build(specs: Mapping[str, TableSpec], kernels: Kernels) -> list[str]:
    from shmps.cache.reports import verdict

    missing = {kernel.name for kernel in kernels if kernel.cache_entry().read(CODE) is None}
    wanted, job = len({kernel.name for kernel in kernels}) + 1, job_entry(specs, kernels)
    lines = [verdict(job, wanted, wanted - len(missing) - (job.read(MANIFEST) is None))]
    of_tables = set()
    for name, spec in specs.items():
        own = {kernel.name for kernel in kernels_for(spec)}
        lines.append(f"  table {name}: {len(own & missing)} of {len(own)} kernels to compile")
        of_tables |= own
    return [*lines, f"  the rest of the job: {len(missing - of_tables)} kernels to compile"]
