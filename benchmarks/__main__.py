"""The command line of the benchmarks."""

import sys
from fnmatch import fnmatch

import click

from benchmarks import (
    adapter,
    clicks,
    dense,
    evolution,
    federated,
    formats,
    growth,
    hosts,
    models,
    recovery,
    sparse,
    startup,
)
from benchmarks.harness import Comparison, markdown_table, measure, run_peer

BENCHMARKS = (clicks, formats, models, dense, sparse, growth, evolution, federated, adapter, hosts, recovery, startup)


def matches(comparison: Comparison, name: str) -> bool:
    return fnmatch(comparison.case, name) or fnmatch(comparison.case, f"{name}/*")


@click.command()
@click.argument("names", nargs=-1)
@click.option("--quick", is_flag=True, help="One run of each case, and without the largest inputs.")
@click.option("--only-shmps", is_flag=True, help="Leave the peers out.")
@click.option("--repeats", type=click.IntRange(1), help="Runs to take the median of.  [default: 3]")
@click.option("--list", "only_list", is_flag=True, help="Name the cases and run nothing.")
def main(names: tuple[str, ...], quick: bool, only_shmps: bool, repeats: int | None, only_list: bool) -> None:
    """Measure shmps beside its peers.

    A NAME is a benchmark (dense), a group (dense/sync), a case (dense/sync/1e4) or a pattern ('sparse/*/async').
    """
    offered = {benchmark: benchmark.comparisons(quick) for benchmark in BENCHMARKS}
    for name in names:
        if not any(matches(each, name) for comparisons in offered.values() for each in comparisons):
            raise click.UsageError(f"no case matches {name!r}; --list names them")
    failed = False
    for benchmark, comparisons in offered.items():
        chosen = [each for each in comparisons if any(matches(each, name) for name in names or ["*"])]
        if chosen and only_list:
            print(*dict.fromkeys(each.case for each in chosen), sep="\n")
        elif chosen:
            trials = [trial for each in chosen for trial in (each.ours, each.other)]
            trials = [trial for trial in trials if not (only_shmps and trial.measure is run_peer)]
            results = measure(trials, repeats or (1 if quick else 3))
            print(f"\n{benchmark.__doc__}\n{markdown_table(chosen, results)}", flush=True)
            failed |= None in results.values()
    sys.exit(failed)


if __name__ == "__main__":
    main()
