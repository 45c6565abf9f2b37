"""PyTorch modules through shmps.torch, in rows a second. Every side trains the same module on the same kind of batch.

`embeddings` looks up 26 Zipf ids a row in an nn.Embedding of 2 million by 32, under a layer of 32, with Adagrad and
1,024 rows a process. `mlp` has 10 million parameters and `small-layers` twelve layers of 64, both with 32 rows. `cnn`
is the example's, with 64. Those use Adam.
"""

from typing import Any

import shmps
from benchmarks.harness import Comparison, Figures, Trial, peer
from benchmarks.timing import job_steps_per_second

UNIT = "rows/s"
PEERS = {"ddp": "DDP on gloo", "hogwild": "torch Hogwild", "threads": "one process, two threads"}
FLOORS = {"embeddings": dict.fromkeys(PEERS, 2.0), "mlp": {"ddp": 1.5}, "cnn": {"ddp": 1.0}, "small-layers": {}}


def loop(worker: Any, name: str, model: Any) -> float:
    from benchmarks.torch_cases import CASES, make_step

    step = make_step(CASES[name], model, CASES[name].batch, shmps.torch.attach(model, worker).step)
    return CASES[name].batch * job_steps_per_second(worker, step)


def train(name: str, mode: str) -> Figures:
    from benchmarks.torch_cases import CASES

    tables = shmps.torch.tables(model := CASES[name].model(), getattr(shmps, CASES[name].optimizer)(1e-3))
    return {UNIT: shmps.launch(loop, tables, args=(name, model), workers=2, mode=mode).returns[0]}


def comparisons(quick: bool) -> list[Comparison]:
    rows = []
    for name, floors in FLOORS.items():
        others = {kind: peer(label, f"torch_training.{kind}", name) for kind, label in PEERS.items()}
        sync, free = (Trial("shmps", train, (name, mode)) for mode in ("sync", "async"))
        rows += [
            Comparison(f"torch/{name}/sync", UNIT, sync, other, floors.get(kind)) for kind, other in others.items()
        ]
        rows.append(Comparison(f"torch/{name}/async", UNIT, free, others["hogwild"]))
    return rows
