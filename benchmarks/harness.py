"""Runs both sides of each comparison in turn, takes medians and writes them as a Markdown table."""

import json
import os
import statistics
import subprocess
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, float]
"""What one run measured, by unit."""

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
TUNED_FOR_TORCH = ONE_THREAD | {
    "GLOO_SOCKET_IFNAME": "lo",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000",
}


@dataclass(frozen=True)
class Trial:
    """Comparisons that hold equal trials share their runs."""

    label: str
    measure: Callable[..., Figures]
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Comparison:
    """`floor` and `goal` bound the ratio of `ours` to `other`: from below for a rate or score, else from above."""

    case: str
    unit: str
    ours: Trial
    other: Trial
    floor: float | None = None
    goal: float | None = None

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith(("/s", "AUC", "accuracy"))


def peer(label: str, function: str, *arguments: Any) -> Trial:
    """A trial of `function`, written "module.name", from the peers' package."""
    return Trial(label, run_peer, (function, *arguments))


def run_peer(function: str, *arguments: Any) -> Figures:
    # The allocator's settings are read when a process starts. They help torch and slow Vowpal Wabbit.
    tuning = TUNED_FOR_TORCH if function.startswith("torch") else ONE_THREAD
    python = ["tests/offline.sh", ".venv-flower/bin/python"] if function.startswith("flower") else [sys.executable]
    output = run([*python, "-m", "benchmarks.peers", function, json.dumps(arguments)], **tuning)
    return dict(json.loads(output.splitlines()[-1]))


def run(command: list[Any], **environment: str) -> str:
    root = Path(__file__).parent.parent
    done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout


def measure(trials: list[Trial], repeats: int) -> dict[Trial, Figures | None]:
    """Median figures, or None for a trial that failed. Trials take turns, so that drift hits all alike."""
    runs: dict[Trial, list[Figures]] = {trial: [] for trial in trials}
    for _ in range(repeats):
        for trial in list(runs):
            try:
                runs[trial].append(trial.measure(*trial.arguments))
            except Exception:
                traceback.print_exc()
                del runs[trial]
            else:
                latest = ", ".join(f"{number(value)} {unit}" for unit, value in runs[trial][-1].items())
                print(f"{trial.label} {list(trial.arguments)}: {latest}", file=sys.stderr)
    return dict.fromkeys(trials) | {
        trial: {unit: statistics.median(each[unit] for each in figures) for unit in figures[0]}
        for trial, figures in runs.items()
    }


def number(value: float) -> str:
    if value >= 1e6:
        return f"{value / 1e6:.3g}M"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def table_cells(comparison: Comparison, results: dict[Trial, Figures | None]) -> list[str]:
    ours, other = results[comparison.ours], results.get(comparison.other)
    unit, floor = comparison.unit, comparison.floor
    ratio = ""
    if ours and other and other[unit]:
        value = ours[unit] / other[unit]
        missed = floor is not None and (value < floor if comparison.is_rate else value > floor)
        ratio = f"{value:.3g}x" + " **missed**" * missed
    sign = "" if comparison.is_rate else "at most "
    return [
        comparison.case,
        unit,
        number(ours[unit]) if ours else "failed",
        comparison.other.label,
        number(other[unit]) if other else "failed" if comparison.other in results else "not run",
        ratio,
        *("" if bound is None else f"{sign}{bound:.3g}x" for bound in (floor, comparison.goal)),
    ]


def markdown_table(comparisons: list[Comparison], results: dict[Trial, Figures | None]) -> str:
    rows = [["Case", "Unit", "shmps", "Against", "Its figure", "Ratio", "Floor", "Goal"]]
    rows += [table_cells(comparison, results) for comparison in comparisons]
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
