"""The command line of the benchmarks."""

import sys
from fnmatch import fnmatch
from pathlib import Path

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
    quality,
    recovery,
    scaling,
    shapes,
    sparse,
    startup,
)
from benchmarks.harness import Comparison, markdown_table, measure, run_peer

BENCHMARKS = {
    "Click logs": clicks,
    "Factorization machines and DeepFM": models,
    "Quality": quality,
    "Dense tables": dense,
    "Sparse tables": sparse,
    "Growing tables": growth,
    "Evolution strategies": evolution,
    "Federated rounds": federated,
    "PyTorch": adapter,
    "Several hosts": hosts,
    "Scaling": scaling,
    "Snapshots and recovery": recovery,
    "Start-up": startup,
    "Formats": formats,
    "Shapes": shapes,
}
PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"


def rewrite_section(title: str, text: str) -> None:
    """The page is its introduction, and then a section for each benchmark."""
    introduction, *parts = PAGE.read_text().split("\n## ")
    sections = dict(part.split("\n", 1) for part in parts) | {title: f"\n{text}\n"}
    PAGE.write_text(
        "\n## ".join([introduction, *(f"{name}\n{sections[name]}" for name in BENCHMARKS if name in sections)])
    )


def matches(comparison: Comparison, name: str) -> bool:
    return fnmatch(comparison.case, name) or fnmatch(comparison.case, f"{name}/*")


@click.command()
@click.argument("names", nargs=-1)
@click.option("--quick", is_flag=True, help="One run of each case, and without the largest inputs.")
@click.option("--only-shmps", is_flag=True, help="Leave the peers out.")
@click.option("--repeats", type=click.IntRange(1), help="Runs to take the median of.  [default: 3]")
@click.option("--list", "only_list", is_flag=True, help="Name the cases and run nothing.")
@click.option("--write", is_flag=True, help="Rewrite the page's section of each benchmark that runs whole.")
def main(
    names: tuple[str, ...], quick: bool, only_shmps: bool, repeats: int | None, only_list: bool, write: bool
) -> None:
    """Measure shmps beside its peers.

    A NAME is a benchmark (dense), a group (dense/sync), a case (dense/sync/1e4) or a pattern ('sparse/*/async').
    """
    offered = {title: benchmark.comparisons(quick) for title, benchmark in BENCHMARKS.items()}
    for name in names:
        if not any(matches(each, name) for comparisons in offered.values() for each in comparisons):
            raise click.UsageError(f"no case matches {name!r}; --list names them")
    failed = False
    for title, comparisons in offered.items():
        chosen = [each for each in comparisons if any(matches(each, name) for name in names or ["*"])]
        if chosen and only_list:
            print(*dict.fromkeys(each.case for each in chosen), sep="\n")
        elif chosen:
            trials = [trial for each in chosen for trial in (each.ours, each.other)]
            trials = [trial for trial in trials if not (only_shmps and trial.measure is run_peer)]
            results = measure(trials, runs := repeats or (1 if quick else 3))
            method, count = (
                (BENCHMARKS[title].__doc__ or "").strip(),
                f"Medians of {runs} runs" if runs > 1 else "One run",
            )
            text = f"{method}\n\n{count}:\n\n{markdown_table(chosen, results)}"
            print(f"\n{text}", flush=True)
            if write and chosen == comparisons and not (quick or only_shmps):
                rewrite_section(title, text)
            failed |= None in results.values()
    sys.exit(failed)


if __name__ == "__main__":
    main()
