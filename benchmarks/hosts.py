"""Two Ray nodes with one core and one worker each, against one host with two workers, for one epoch.

`flights` is its training rows twenty times over, so ids recur. In `clicks` most ids come once, which is the worst case.
The rate is the epoch's own, from its first batch until all hosts have settled, so it leaves out Ray's start-up. Both
nodes are on this machine, so the network is loopback. MB are the ids and weights that the hosts sent each other.
"""

import json
import os
import re
import sys
import tempfile
from contextlib import ExitStack, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import shmps
from benchmarks.click_data import FOLDER, click_file, warm_click_file
from benchmarks.harness import Comparison, Figures, Trial, run
from examples.flights import write_flights

NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 1 << 30, "node_ip_address": "127.0.0.1"}


def two_nodes(stack: ExitStack) -> str:
    from ray.cluster_utils import Cluster

    cluster, cores = Cluster(), sorted(os.sched_getaffinity(0))
    stack.callback(cluster.shutdown)
    for number, core in enumerate(cores[:2]):
        os.sched_setaffinity(0, [core])
        cluster.add_node(**NODE, **({} if number else {"include_dashboard": False}))
    os.sched_setaffinity(0, cores)
    return str(cluster.address)


def files(part: str) -> tuple[Path, Path, str]:
    """For training and testing, and their label."""
    if part != "flights":
        return warm_click_file(part, "tsv"), click_file("test", "tsv"), "label"
    if not (many := FOLDER / "flights/many.csv").exists():
        write_flights(many.parent)
        header, _, rows = many.with_name("train.csv").read_text().partition("\n")
        many.write_text(f"{header}\n{rows * 20}")
    return many, many.with_name("test.csv"), "late"


def train(part: str, model: str, hosts: dict[str, Any]) -> Figures:
    from shmps.models.prediction import Predictor

    rows, test, label = files(part)
    with ExitStack() as stack:
        out, said = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(redirect_stderr(StringIO()))
        where = {"workers": 1, "ray_address": two_nodes(stack), **hosts} if hosts else {"workers": 2}
        result = shmps.train(train=rows, label=label, model=model, epochs=1, threads=1, out=out, **where)
        rate = float(re.findall(r"([\d,]+) rows/s", said.getvalue())[-1].replace(",", ""))
        exchanges, sent = result.traffic or (0, 0)
        loss = Predictor(out).evaluate([str(test)])["log_loss"]
        return {"rows/s": rate, "log loss": loss, "MB": sent / 1e6, "MB an exchange": sent / 1e6 / max(exchanges, 1)}


def offline(part: str, model: str, hosts: tuple[tuple[str, Any], ...] = ()) -> Figures:
    output = run(["tests/offline.sh", sys.executable, "-m", "benchmarks.hosts", json.dumps([part, model, dict(hosts)])])
    return dict(json.loads(output.splitlines()[-1]))


def comparisons(quick: bool) -> list[Comparison]:
    rows, clicks = [], "small" if quick else "train"
    for name, case in {
        "flights-lr": ("flights", "lr"),
        "flights-fm": ("flights", "fm"),
        "clicks-lr": (clicks, "lr"),
    }.items():
        one, two = Trial("one host", offline, case), Trial("two hosts", offline, (*case, (("hosts", 2),)))
        rows += [Comparison(f"hosts/{name}", "rows/s", two, one, 0.7)]
        rows += [Comparison(f"hosts/{name}", unit, two, one) for unit in ("log loss", "MB", "MB an exchange")]
    over_all = Trial("rows averaged over all hosts", offline, (clicks, "lr", (("hosts", 2), ("row_mean", "all"))))
    return [*rows, Comparison("hosts/row-mean", "log loss", two, over_all)]


if __name__ == "__main__":
    print(json.dumps(train(*json.loads(sys.argv[1]))))
