"""Reaching a Ray cluster, or starting a private one, and choosing its nodes."""

import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray

from shmps.errors import InputError

_CONNECT_SECONDS = 20.0
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR}
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second means loopback


@contextmanager
def connected(address: str | None, say: Callable[[str], None]) -> Iterator[bool]:
    """Gives whether the cluster is a private one, on this machine alone. A program's own connection stays open."""
    if ray.is_initialized():
        yield False
        return
    with tempfile.TemporaryDirectory(prefix="shmps-") as scratch:
        try:
            if address := address or os.environ.get("RAY_ADDRESS"):
                _join(address)
            else:
                say("there is no --ray-address, so all hosts run on this machine, in a Ray of their own")
                _start_private(scratch)
            yield not address
        finally:
            ray.shutdown()


def _start_private(scratch: str) -> None:
    # Ray asks cloud metadata services where it runs, unless this file in its home says so.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    _lend_token(Path.home() / ".ray/auth_token", Path(scratch, ".ray/auth_token"))
    loopback = patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # which Ray read as it was imported
    with patch.dict(os.environ, _PRIVATE, HOME=scratch), loopback, _keeping_sigterm():
        ray.init(
            "local",
            include_dashboard=False,
            num_cpus=0,
            num_gpus=0,
            _node_ip_address="127.0.0.1",
            _temp_dir=scratch,
            **_QUIET,
        )


def _lend_token(own: Path, lent: Path) -> None:
    """Ray remembers one token for the life of a process, so it must be the one that the user's own Ray would have."""
    for path in (own, lent):
        if not path.exists():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            path.touch(mode=0o600)
            path.write_text(secrets.token_hex(32) if path is own else own.read_text())


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray's handler would exit with no checkpoint. Like Ray, this can act only in the main thread."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _join(address: str) -> None:
    """Ray itself tries an address for many minutes."""
    if address.startswith("ray://"):
        raise InputError("a Ray Client address will not do: run on a node of the cluster, and give HOST:PORT or auto")
    joined: Future[Any] = Future()

    def join() -> None:
        try:
            if address != "auto":
                place = urlsplit(f"//{address}")
                socket.create_connection((place.hostname, place.port or 0), _CONNECT_SECONDS).close()
            joined.set_result(ray.init(address, **_QUIET))
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    try:
        joined.result(_CONNECT_SECONDS)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or f"no answer in {_CONNECT_SECONDS:.0f} s"
        raise InputError(f"cannot reach Ray at {address}: {reason}") from None


def live_nodes() -> list[str]:
    """The ids of those that take work, the one with the most CPUs first."""
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return [
        node["NodeID"] for node in sorted(nodes, key=lambda node: (-node["Resources"].get("CPU", 0), node["NodeID"]))
    ]
