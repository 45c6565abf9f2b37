"""What a run folder holds, with every file checked."""

import os
from typing import Any

from shmps.checkpoints.files import DamagedError
from shmps.checkpoints.folder import RunFolder
from shmps.errors import RunFolderError
from shmps.snapshots import store


def inspect(run_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """As JSON. `model` is the checkpoint that `load` reads, and `job` and `tables` are from that one."""
    folder = RunFolder(run_dir)
    live = folder.live_job()
    checkpoints = [_checkpoint(folder, number) for number in folder.numbers()]
    report: dict[str, Any] = {
        "format": folder.marker()["format"],
        "running": live is not None,
        "outcome": folder.outcome(),
        "snapshots": [{"iteration": each, "bytes": size} for each, size in (store.held(live) if live else {}).items()],
        "checkpoints": [each for each in checkpoints if each["number"] in folder.numbers()],  # unless pruned meanwhile
    }
    try:
        model = folder.model()
    except RunFolderError:
        return report | {"model": None, "job": None, "tables": {}}
    job = model.manifest["job"]
    tables = {
        name: {
            "kind": form.kind,
            "shape": [table["rows"], form.dim] if form.kind == "keyed" else table["shape"],
            "optimizer": job["tables"][name]["optimizer"],
            "updates": table["updates"],
        }
        for (name, form), table in zip(model.forms.items(), model.manifest["tables"].values(), strict=True)
    }
    facts = {key: job[key] for key in ("workers", "mode", "seed", "about")}
    return report | {"model": model.number, "job": facts, "tables": tables}


def _checkpoint(folder: RunFolder, number: int) -> dict[str, Any]:
    try:
        (found := folder.open(number)).check()
        size = sum(path.stat().st_size for path in found.folder.iterdir())
    except (DamagedError, FileNotFoundError) as error:
        return {"number": number, "step": None, "score": None, "bytes": None, "fault": str(error)}
    score = found.best.score if found.best and found.best.number == number else None
    return {"number": number, "step": found.manifest["step"], "score": score, "bytes": size, "fault": None}


def as_text(report: dict[str, Any]) -> str:
    lines = [f"format {report['format']}, {'running' if report['running'] else 'not running'}"]
    lines[0] += f" ({report['outcome']})" * bool(report["outcome"] and not report["running"])
    if job := report["job"]:
        lines[0] += f", {job['workers']} {job['mode']} worker{'s' * (job['workers'] > 1)}, seed {job['seed']}"
    for name, table in report["tables"].items():
        shape = " x ".join(f"{axis:,}" for axis in table["shape"]) or "scalar"
        lines.append(
            f"table {name!r}: {table['kind']} {shape}, {table['optimizer']['name']}, {table['updates']:,} updates"
        )
    for each in report["checkpoints"]:
        facts = each["fault"] or f"step {each['step']:,}, {each['bytes']:,} bytes"
        facts += "" if each["score"] is None else f", score {each['score']:.6g}"
        lines.append(f"checkpoint {each['number']}: {facts}" + " (the model)" * (each["number"] == report["model"]))
    lines += [] if report["checkpoints"] else ["no checkpoint yet"]
    lines += [f"snapshot {each['iteration']}: {each['bytes']:,} bytes of shared memory" for each in report["snapshots"]]
    return "\n".join(lines)
