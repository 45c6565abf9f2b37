"""`shmps status`: this user's live jobs."""

import json
import time
from contextlib import suppress
from typing import Any

import psutil

from shmps.checkpoints.folder import RunFolder
from shmps.errors import RunFolderError
from shmps.memory import shown_bytes
from shmps.runtime.journal import STATUS
from shmps.segments import all_jobs
from shmps.viewing.text import columns, duration, number, printable, workers_of

_CPU_SECONDS = 0.25


def gather(run: str | None) -> list[dict[str, Any]]:
    """As JSON. A run that has no job is listed too, as not running."""
    folder = RunFolder(run) if run else None
    jobs = []
    for segments in filter(None, [folder.live_job()]) if folder else all_jobs():
        with suppress(FileNotFoundError, PermissionError):
            if segments.is_alive():
                jobs.append(json.loads(segments.path(STATUS).read_bytes()))
    if folder and not jobs:
        out, outcome = str(folder.root), folder.outcome()
        return [{"out": out, "running": outcome == "running", "outcome": outcome, "checkpoint": _checkpoint(out)}]
    processes = [_watch(job.pop("pids")) for job in jobs]
    time.sleep(_CPU_SECONDS * bool(jobs))
    return [_summary(job) | {"processes": _measure(each)} for job, each in zip(jobs, processes, strict=True)]


def _watch(pids: dict[str, int]) -> dict[str, Any]:
    """Those of other hosts are left out, as their ids mean nothing here."""
    processes = {}
    for role, pid in pids.items():
        with suppress(psutil.Error):
            if not role.startswith("host"):
                (process := psutil.Process(pid)).cpu_percent()
                processes[role] = process
    return processes


def _measure(processes: dict[str, Any]) -> list[dict[str, Any]]:
    found = []
    for role, process in processes.items():
        with suppress(psutil.Error):
            memory, cpu = process.memory_info(), process.cpu_percent()
            found.append(
                {"role": role, "pid": process.pid, "cpu_percent": cpu, "own_bytes": memory.rss - memory.shared}
            )
    return found


def _summary(job: dict[str, Any]) -> dict[str, Any]:
    spent = job.get("worker_seconds", {})
    shares = {activity: seconds / sum(spent.values()) for activity, seconds in spent.items()}
    return job | {"running": True, "time_shares": shares, "checkpoint": _checkpoint(job["out"])}


def _checkpoint(out: str | None) -> dict[str, Any] | None:
    with suppress(RunFolderError, OSError, IndexError):
        if out:
            newest = (folder := RunFolder(out)).open(folder.numbers()[-1])
            return {"step": newest.manifest["step"], "seconds_ago": time.time() - newest.folder.stat().st_mtime}
    return None


def as_text(jobs: list[dict[str, Any]]) -> str:
    return "\n\n".join("\n".join(_lines(job)) for job in jobs) or "no job is running"


def _lines(job: dict[str, Any]) -> list[str]:
    saved = (
        job["checkpoint"] and f"step {job['checkpoint']['step']:,}, {duration(job['checkpoint']['seconds_ago'])} ago"
    )
    title, facts = printable(job["out"] or f"job {job['job']}"), {"checkpoint": saved or "none"}
    if "processes" not in job:
        state = "starting" if job["running"] else "not running" + f" ({job['outcome']})" * bool(job["outcome"])
        return [f"{title}: {state}", *columns(list(facts.items()))]
    facts = {
        "steps": f"{job.get('steps', 0):,}, {number(job['steps_a_second'])} a second",
        "staleness": f"{job.get('staleness', 0):,} steps between the first worker and the last",
        "time": ", ".join(f"{activity} {share:.0%}" for activity, share in job["time_shares"].items()),
        "latest": ", ".join(f"{printable(name)} {number(value)}" for name, value in job["latest"].items()),
        "restarts": str(job["restarts"]),
    } | facts
    tables = [
        (printable(name), f"{size['rows']:,}", shown_bytes(size["bytes"]))
        for name, size in job.get("tables", {}).items()
    ]
    processes = [
        (each["role"], str(each["pid"]), f"{each['cpu_percent']:.0f}%", shown_bytes(each["own_bytes"]))
        for each in job["processes"]
    ]
    return [
        f"{title}: {printable(job['kind'])}, {workers_of(job)}, for {duration(job['seconds'])}",
        *columns([pair for pair in facts.items() if pair[1]]),
        "",
        *columns([("process", "pid", "CPU", "own memory"), *processes]),
        *(["", *columns([("table", "rows", "size"), *tables])] if tables else []),
    ]
