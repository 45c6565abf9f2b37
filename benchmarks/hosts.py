"""Two Ray nodes with one core and one worker each, against one host with two workers: `lr` and `fm` on the click rows.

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
from typing import Any

import shmps
from benchmarks.click_data import click_file, warm_click_file
from benchmarks.harness import Comparison, Figures, Trial, run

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


def train(part: str, model: str, hosts: dict[str, Any]) -> Figures:
    from shmps.models.prediction import Predictor

    with ExitStack() as stack:
        out, said = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(redirect_stderr(StringIO()))
        where = {"workers": 1, "ray_address": two_nodes(stack), **hosts} if hosts else {"workers": 2}
        result = shmps.train(
            train=warm_click_file(part, "tsv"), label="label", model=model, epochs=1, threads=1, out=out, **where
        )
        rate = float(re.findall(r"([\d,]+) rows/s", said.getvalue())[-1].replace(",", ""))
        exchanges, sent = result.traffic or (0, 0)
        loss = Predictor(out).evaluate([str(click_file("test", "tsv"))])["log_loss"]
        return {"rows/s": rate, "log loss": loss, "MB": sent / 1e6, "MB an exchange": sent / 1e6 / max(exchanges, 1)}


def offline(part: str, model: str, hosts: tuple[tuple[str, Any], ...] = ()) -> Figures:
    output = run(["tests/offline.sh", sys.executable, "-m", "benchmarks.hosts", json.dumps([part, model, dict(hosts)])])
    return dict(json.loads(output.splitlines()[-1]))


def comparisons(quick: bool) -> list[Comparison]:
    rows = []
    for model, part in {"lr": "small" if quick else "train", "fm": "small"}.items():
        one, two = (
            Trial("one host", offline, (part, model)),
            Trial("two hosts", offline, (part, model, (("hosts", 2),))),
        )
        over_all = Trial("rows averaged over all hosts", offline, (part, model, (("hosts", 2), ("row_mean", "all"))))
        rows += [
            Comparison(f"hosts/{model}", "rows/s", two, one, 0.7),
            Comparison(f"hosts/{model}", "log loss", two, one),
            Comparison(f"hosts/{model}-row-mean", "log loss", two, over_all),
            *(Comparison(f"hosts/{model}", unit, two, two) for unit in ("MB", "MB an exchange")),
        ]
    return rows


if __name__ == "__main__":
    print(json.dumps(train(*json.loads(sys.argv[1]))))
