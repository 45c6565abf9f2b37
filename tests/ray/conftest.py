"""A real two-node cluster. `make test-ray` runs this in a network namespace with only loopback."""

import socket

import pytest
import ray
from ray.cluster_utils import Cluster

NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}


@pytest.fixture(scope="session", autouse=True)
def no_way_out():
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        pytest.exit("Ray reaches outward by default: run these through `make test-ray`", 2)


@pytest.fixture(scope="module")
def cluster():
    made = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
    made.add_node(**NODE)
    yield made
    ray.shutdown()
    made.shutdown()
