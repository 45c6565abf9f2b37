"""The Ray that shmps starts itself."""

import ipaddress
import os
import subprocess
import sys

import psutil

import shmps


def test_it_listens_on_loopback_only_and_sends_no_statistics(monkeypatch):
    def look(worker):
        worker.push("w", [1.0])
        worker.step()
        listening = [each.laddr.ip for each in psutil.net_connections("inet") if each.status == psutil.CONN_LISTEN]
        return listening, os.environ["RAY_USAGE_STATS_ENABLED"], os.environ["HOME"]

    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    result = shmps.launch(look, {"w": shmps.Dense(1)}, hosts=2, workers=1)
    listening, statistics, home = result.returns[0]
    addresses = {getattr(each, "ipv4_mapped", None) or each for each in map(ipaddress.ip_address, listening)}
    assert addresses and all(each.is_loopback for each in addresses), addresses
    assert (statistics, home, result.snapshot["w"]) == ("0", os.environ["HOME"], 2)
    assert shmps.launch(lambda worker: worker.rank, {}, hosts=2, workers=1).returns == [0, 1]


def test_without_hosts_ray_is_never_imported_and_without_ray_hosts_are_refused():
    script = """
import sys, shmps
print(shmps.launch(lambda worker: "ray" in sys.modules, {}, workers=1).returns, "ray" in sys.modules)
sys.modules["ray"] = None
shmps.launch(print, {}, hosts=2)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[False] False\n" and "InputError: several hosts need Ray" in done.stderr


def test_a_first_try_on_a_machine_with_an_outward_address(tmp_path):
    script = """
import ray, shmps
ray._private.services.node_ip_address_from_perspective = lambda *_: exit("Ray looked for an outward address")
print(shmps.launch(lambda worker: worker.rank, {}, hosts=2, workers=1).returns)
"""
    fresh = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=fresh, text=True) == "[0, 1]\n"
