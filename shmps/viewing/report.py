"""`shmps report`: one page with no script and no outside file."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, tostring

from shmps.checkpoints.folder import RunFolder
from shmps.errors import InputError, RunFolderError
from shmps.memory import shown_bytes
from shmps.runtime.journal import RATE_STEPS, kind_of
from shmps.viewing.log import Log
from shmps.viewing.plots import Points, add, bar_plot, line_plot
from shmps.viewing.text import duration, workers_of

_STYLE = """
:root { color-scheme: light dark; --faint: #8884; --soft: #7d8794 }
body { font: 15px/1.45 system-ui, sans-serif; margin: 24px auto; padding: 0 20px; max-width: 1320px }
h1 { font-size: 22px; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 15px; margin: 0 0 6px; overflow-wrap: anywhere }
p { color: var(--soft); margin: 4px 0 20px }
main { display: grid; gap: 16px; grid-template-columns: repeat(auto-fill, minmax(min(360px, 100%), 1fr)) }
figure, section { margin: 0; padding: 14px; border: 1px solid var(--faint); border-radius: 8px; overflow-x: auto }
section { margin-top: 16px } figcaption { font-size: 13px; color: var(--soft) } figcaption span { margin-right: 12px }
svg { width: 100% } text { font-size: 11px; fill: var(--soft) } polyline { fill: none; stroke-width: 1.8 }
.grid { stroke: var(--faint) } .guide { stroke: var(--soft); stroke-dasharray: 4 }
.mark { stroke: #d33; stroke-dasharray: 4 }
td, th { text-align: left; vertical-align: top; padding: 2px 24px 2px 0; white-space: pre-wrap }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_BUILT_IN = {"Loss": ("loss",), "Validation loss": ("held_out_loss",), "Rows a second, by epoch": ("rows_a_second",)}
_PLOTS = {  # of the numbers that a kind of job logs itself; and those that are left out
    "evolve": (
        {"Reward": ("reward", "max", "best"), "Samples": ("stale", "dropped", "failed")},
        "generation evaluations seconds",
    ),
    "federate": ({"Clients": ("updates", "dropouts", "refused")}, "round failed dropped stale examples clock seconds"),
    "function": ({}, ""),
}
_X_LABELS = {"evolve": "generation", "federate": "round"}
_MOST_PLOTS, _MOST_TABLES, _CALIBRATION_GROUPS = 24, 100, 12


def write(run: str, out: str) -> None:
    folder = RunFolder(run)
    folder.marker()
    if Path(out).is_file() and not out.lower().endswith((".html", ".htm")):
        raise InputError(f"{out} exists, and is no .html page to replace")
    try:
        Path(out).write_text(page(folder), encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None


def page(folder: RunFolder) -> str:
    log, manifest = Log(folder.log if folder.log.exists() else Path(os.devnull)), dict[str, Any]()
    with suppress(RunFolderError):
        manifest = folder.model().manifest
    kind, html = log.facts.get("kind") or kind_of(manifest.get("job", {}).get("about")), Element("html", lang="en")
    head, body = add(html, "head"), add(html, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", http_equiv="Content-Security-Policy", content=_POLICY)
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", f"{folder.root.name} - shmps")
    add(head, "style", _STYLE)
    add(body, "h1", folder.root.name)
    add(body, "p", " · ".join([kind, *_headline(log, manifest, folder.live_job() is not None)]))
    plots = add(body, "main")
    _logged_numbers(plots, log, kind)
    if log.curves:
        _curves(plots, log.curves)
    _samples(plots, log, _X_LABELS.get(kind, "step"))
    _table(body, "Restarts and resumes", [(duration(clock), text) for clock, text in log.breaks] or [("none",)])
    _table(body, "Tables", _tables(manifest))
    _table(body, "Notices", [(duration(clock), text) for clock, text in log.notices])
    return "<!DOCTYPE html>\n" + tostring(html, "unicode", method="html")


def _headline(log: Log, manifest: dict[str, Any], running: bool) -> list[str]:
    model = [f"the model is of step {manifest['step']:,}" if manifest else "no checkpoint"]
    if not log.facts:
        return [*model, "this run has no metrics log"]
    if not log.facts["workers"]:
        return ["by ask and tell", *model]
    outcome = "running" if running else log.outcome or "killed"
    return [workers_of(log.facts), f"{outcome} after {duration(log.clock)}", *model]


def _logged_numbers(parent: Element, log: Log, kind: str) -> None:
    own, hidden = _PLOTS.get(kind, (_BUILT_IN, " ".join(log.series)))
    taken = {*hidden.split(), *itertools.chain(*own.values())}
    others = {name: (name,) for name in log.series if name not in taken}
    for title, names in list((others | own if kind == "federate" else own | others).items())[:_MOST_PLOTS]:
        lines = {name: log.series[name].points() for name in names if name in log.series}
        line_plot(parent, title, lines, _X_LABELS.get(kind, "step"))


def _curves(parent: Element, curves: dict[str, Any]) -> None:
    bins = list(zip(curves["probability"], curves["negatives"], curves["positives"], strict=True))
    negatives, positives = sum(curves["negatives"]), sum(curves["positives"])
    if not (negatives and positives):
        return
    rows = f"epoch {curves['epoch']}, {'held-out rows' if curves['held_out'] else 'training rows before each update'}"
    roc = [(0.0, 0.0)]
    for _, wrong, right in reversed(bins):
        roc.append((roc[-1][0] + wrong / negatives, roc[-1][1] + right / positives))
    area = sum((b[0] - a[0]) * (a[1] + b[1]) / 2 for a, b in itertools.pairwise(roc))
    line_plot(parent, "ROC", {"": roc}, "false positive rate", diagonal=True, note=f"AUC {area:.3f}; {rows}")
    groups, seen = dict[int, list[float]](), 0.0
    for chance, wrong, right in bins:
        sums = groups.setdefault(int(_CALIBRATION_GROUPS * seen / (negatives + positives)), [0.0, 0.0, 0.0])
        sums[:], seen = (
            (sums[0] + chance * (wrong + right), sums[1] + right, sums[2] + wrong + right),
            seen + wrong + right,
        )
    points = [(predicted / count, right / count) for predicted, right, count in groups.values()]
    line_plot(
        parent, "Calibration", {"": points}, "predicted probability", diagonal=True, note=f"Observed share; {rows}"
    )


def _rates(samples: list[dict[str, Any]]) -> Points:
    """Each over enough steps not to jump between nothing and one, unless there is a long lull."""
    points, first = [], samples[0] if samples else {}
    for last in samples:
        steps, seconds = last["steps"] - first["steps"], last["seconds"] - first["seconds"]
        if seconds > 0.02 and (steps >= RATE_STEPS or seconds > samples[-1]["seconds"] / 6):
            points.append((last["clock"], max(steps, 0) / seconds))
            first = last
    return points


def _samples(parent: Element, log: Log, step: str) -> None:
    attempts = [[each for each in samples if "steps" in each] for samples in log.attempts]
    marks, samples = [clock for clock, _ in log.breaks], list(itertools.chain(*attempts))
    rates = [point for each in attempts for point in _rates(each)]
    common: dict[str, Any] = {
        "from_zero": True,
        "marks": marks,
        "note": "Red lines: restarts and resumes" * bool(marks),
    }
    line_plot(parent, f"Throughput, in {step}s a second", {"": rates}, "seconds", **common)
    spent = sum((Counter(each[-1].get("worker_seconds")) for each in attempts if each), Counter[str]())
    bar_plot(parent, "Where the workers' time went", spent, "Working is in the function; updating is in the tables")
    named = samples[-1]["tables"] if samples else {}
    rows = {
        name: [(each["clock"], each["tables"][name]["rows"]) for each in samples if name in each["tables"]]
        for name in named
    }
    grown = {name: points for name, points in rows.items() if len({count for _, count in points}) > 1}
    sizes = {"": [(each["clock"], each["bytes"]) for each in samples]}
    line_plot(parent, f"Table growth, in {'rows' if grown else 'bytes'}", grown or sizes, "seconds", **common)


def _tables(manifest: dict[str, Any]) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = []
    for name, table in list(manifest.get("tables", {}).items())[:_MOST_TABLES]:
        shape = [table["rows"], *table["shape"][1:]] if table["shape"] else []
        weights = shown_bytes(4 * math.prod(shape))
        optimizer = manifest["job"]["tables"][name]["optimizer"]["name"]
        rows.append(
            (name, table["kind"], " x ".join(f"{axis:,}" for axis in shape), f"{weights} of weights", optimizer)
        )
    return rows


def _table(parent: Element, title: str, rows: Sequence[Sequence[str]]) -> None:
    if rows:
        add(section := add(parent, "section"), "h2", title)
        table = add(section, "table")
        for cells in rows:
            row = add(table, "tr")
            for cell in cells:
                add(row, "td", cell)
