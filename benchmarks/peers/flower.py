"""Flower's FedAvg on two Ray actors, through `start_simulation`, which unlike `run_simulation` does not poll."""

import logging
import time

import numpy as np
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig
from flwr.server.strategy import FedAvg
from flwr.simulation import start_simulation

from benchmarks.harness import Figures

ROUNDS, WARM_UP = 60, 10
RAY = {"include_dashboard": False, "num_cpus": 2, "num_gpus": 0, "_node_ip_address": "127.0.0.1"}


def idle_rounds(size: int, tensors: int, clients: int, per_round: int) -> Figures:
    class Idle(NumPyClient):
        def fit(self, parameters, config):
            return parameters, 1, {}

    logging.getLogger("flwr").setLevel(logging.ERROR)
    ends: list[float] = []
    strategy = FedAvg(
        fraction_fit=per_round / clients,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(np.split(np.ones(size, np.float32), tensors)),
        evaluate_fn=lambda *_: ends.append(time.monotonic()),
    )
    start_simulation(
        client_fn=lambda context: Idle().to_client(),
        num_clients=clients,
        config=ServerConfig(num_rounds=ROUNDS),
        strategy=strategy,
        client_resources={"num_cpus": 1, "num_gpus": 0},
        ray_init_args=RAY,
    )
    return {"rounds/s": (ROUNDS - WARM_UP) / (ends[-1] - ends[WARM_UP])}
