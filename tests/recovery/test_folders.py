"""Run folders that are damaged, full, taken or from another release."""

import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import shmps
from shmps.checkpoints import plain
from shmps.checkpoints.files import file_digest, write_tensors
from shmps.checkpoints.folder import RunFolder
from shmps.models.prediction import Predictor
from tests.recovery import jobs
from tests.recovery.jobs import bits, checkpoints

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
TABLES = jobs.every_table({"adam": jobs.OPTIMIZERS["adam"]})
FILES = ["manifest.json", "weights.safetensors", "state.safetensors", "worker-1.safetensors"]


@pytest.fixture
def run(tmp_path):
    """Written by the first release: `launch` below, with checkpoint_every=10, ended by an error after step 35."""
    return shutil.copytree(FIXTURES / "function", tmp_path / "run")


def launch(run, tables=TABLES, data=None, at_step=None, **options):
    arguments = (list(tables), jobs.data() if data is None else data, at_step)
    return shmps.launch(jobs.train, tables, args=arguments, **{"workers": 2, "out": run} | options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def damage(path, how="altered"):
    content = bytearray(path.read_bytes())
    content[content.index(b'"step": ') + 8 if path.suffix == ".json" else -1] ^= 1
    if how == "missing":
        path.unlink()
    else:
        path.write_bytes(content if how == "altered" else content[: len(content) // 2])


def assert_ends_as_recorded(snapshot):
    """Close and not equal, since another processor may round otherwise."""
    final = load_file(FIXTURES / "function-final.safetensors")
    assert snapshot["keyed adam"].ids.tolist() == final["keyed adam.ids"].tolist()
    for name, table in snapshot.items():
        np.testing.assert_allclose(getattr(table, "weights", table), final[name], atol=1e-5)


def test_a_function_run_of_format_1_resumes(run):
    assert shmps.load(run).step == 30
    assert_ends_as_recorded(launch(run, resume=True).snapshot)


def test_an_lr_run_of_format_1_predicts_and_trains_on():
    predicted = Predictor(FIXTURES / "lr").predict(FIXTURES / "clicks.csv")
    np.testing.assert_allclose(predicted, np.loadtxt(FIXTURES / "lr-predictions.txt"), atol=1e-6)
    further = shmps.train(train=FIXTURES / "clicks.csv", start_from=FIXTURES / "lr", workers=1, epochs=1).snapshot
    assert further["weights"].ids.tolist() == shmps.load(FIXTURES / "lr")["weights"].ids.tolist()


@pytest.mark.parametrize("how", ["altered", "truncated", "missing"])
@pytest.mark.parametrize("file", FILES)
def test_damage_is_found_and_named(file, how, run):
    damage(checkpoints(run)[-1].folder / file, how)
    said = []
    assert RunFolder(run).newest_sound(said.append).manifest["step"] == 20 and file in said[0]
    if file in FILES[:2]:
        for read in (shmps.load, shmps.attach):
            with pytest.raises(shmps.RunFolderError, match=f"{file} is missing or damaged"):
                read(run)


def test_resume_falls_back_and_says_so(run):
    damage(checkpoints(run)[-1].folder / "state.safetensors")
    notices = []
    assert_ends_as_recorded(launch(run, resume=True, on_event=notices.append).snapshot)
    assert "falling back" in notices[0].text and notices[1].text == "resuming from step 20"


def test_resume_without_a_checkpoint_begins_and_says_so(tmp_path):
    notices = []
    assert_ends_as_recorded(launch(tmp_path, resume=True, on_event=notices.append).snapshot)
    assert "starts from the beginning" in notices[0].text


def test_resume_never_starts_over_when_all_is_damaged(run):
    for each in checkpoints(run):
        damage(each.folder / "weights.safetensors")
    with pytest.raises(shmps.RunFolderError, match="no checkpoint is sound"):
        launch(run, resume=True)


@pytest.mark.parametrize("file", ["run.json", "checkpoints/checkpoint-00000003/manifest.json"])
def test_a_newer_format_is_refused(file, run):
    (run / file).write_text(json.dumps({"format": 2}))
    for action in (shmps.load, lambda run: launch(run, resume=True), lambda run: launch(None, start_from=run)):
        with pytest.raises(shmps.RunFolderError, match=r"has format 2.*upgrade"):
            action(run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tables": TABLES | {"dense adam": shmps.Dense(4)}}, r"dense adam.shape has changed from \[5, 3\] to \[4\]"),
        ({"tables": jobs.every_table({"adam": shmps.Adam(0.02, weight_decay=0.01)})}, "lr has changed from 0.01"),
        ({"tables": TABLES | {"more": shmps.Dense(4)}}, "tables.more has changed"),
        ({"data": jobs.data() + np.eye(jobs.ROWS, 3, dtype="f4")}, "data in args has changed"),
        ({"workers": 3}, "workers has changed from 2 to 3"),
        ({"seed": 1}, "seed has changed"),
        ({"resume": False}, "already holds a run"),
    ],
)
def test_another_job_is_not_resumed(change, message, run):
    before = contents(run / "checkpoints")
    with pytest.raises(shmps.RunFolderError, match=message):
        launch(run, **{"resume": True} | change)
    assert contents(run / "checkpoints") == before


def test_a_second_job_is_refused(run):
    with RunFolder(run).claimed("first", resume=True, overwrite=False):
        before = contents(run)
        for option in ("resume", "overwrite"):
            with pytest.raises(shmps.RunFolderError, match="in use by another job"):
                launch(run, **{option: True})
        assert contents(run) == before


def test_only_what_shmps_wrote_is_removed(run):
    older, newer = (each.folder for each in checkpoints(run))
    kept = [shutil.copytree(newer, newer.with_name(name)) for name in ("20240101", "7.partial", f"{newer.name}.copy")]
    (older / "notes.txt").write_text("mine")
    before = [contents(folder) for folder in (*kept, older)]
    launch(run, overwrite=True, keep=1)
    assert [contents(folder) for folder in (*kept, older)] == before and not newer.exists()
    assert shmps.load(run).step == jobs.STEPS


def test_a_run_that_fails_leaves_the_one_that_it_was_to_overwrite(run):
    before = bits(shmps.load(run))
    with pytest.raises(ZeroDivisionError):
        launch(run, overwrite=True, at_step=lambda worker: 1 / 0)
    assert bits(shmps.load(run)) == before and RunFolder(run).newest_sound(print) is None


def test_another_programs_run_json_is_left_alone(tmp_path):
    (tmp_path / "run.json").write_text('{"mine": 1}')
    with pytest.raises(shmps.RunFolderError, match="not from shmps"):
        launch(tmp_path, overwrite=True)
    assert contents(tmp_path) == {tmp_path / "run.json": b'{"mine": 1}'}


def with_small_mount(folder, size, source):
    """Runs Python in a mount namespace of its own, where `folder` is that small."""
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', folder]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    done = subprocess.run([*mount, sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(tmp_path):
    source = f"""
        import os, numpy as np, shmps

        def count(worker):
            while worker.steps < 5:
                worker.push("w", np.ones(100_000, "f4"))
                worker.step()

        run = {str(tmp_path / "run")!r}
        try:
            shmps.launch(count, dict(w=shmps.Dense(100_000)), workers=1, checkpoint_every=1, out=run)
        except shmps.RunFolderError as error:
            print(error)
        print(set(shmps.load(run)["w"].tolist()), len(os.listdir(run + "/checkpoints")))
    """
    lines = with_small_mount(tmp_path, "1m", source).stdout.splitlines()
    assert lines == [f"cannot write to {tmp_path / 'run'}: No space left on device", "{2.0} 2"]


def test_without_room_for_cuts_the_disk_holds_the_best_and_serves_for_recovery(tmp_path):
    source = f"""
        import os, numpy as np, shmps

        def scored(worker):
            while worker.steps < 4:
                worker.push("e", np.ones((1, 10), "f4"), [0])
                worker.step()
                worker.checkpoint(score=abs(worker.steps - 2))
                if worker.steps == 3 and not os.path.exists(died := {str(tmp_path / "died")!r}):
                    os.mkdir(died)
                    os.kill(os.getpid(), 9)

        run = {str(tmp_path / "run")!r}
        result = shmps.launch(scored, dict(e=shmps.Sparse(10, 400_000)), workers=1, restarts=1, out=run)
        print(result.snapshot["e"][0, 0], shmps.load(run)["e"][0, 0], result.steps)
    """
    done = with_small_mount("/dev/shm", "28m", source)
    assert done.stdout == "2.0 2.0 4\n" and "no room for a recovery" in done.stderr and "from step 2" in done.stderr


def test_memory_is_stated_before_the_run(tmp_path):
    def interrupt(notice):
        raise LookupError(notice.text)

    tables = {"w": shmps.Dense(100_000_000, optimizer=shmps.Adam()), "e": shmps.Sparse(8, optimizer=shmps.Adagrad())}
    with pytest.raises((LookupError, shmps.SharedMemoryError)) as caught:
        shmps.launch(print, tables, workers=2, out=tmp_path, on_event=interrupt)
    if caught.type is shmps.SharedMemoryError:
        pytest.skip("this host has too little shared memory")
    assert "4.40 GB (tables 1.20 GB, gradients 800 MB, recovery 2.40 GB)" in str(caught.value)
    assert "400 MB for each snapshot" in str(caught.value) and "bytes for each new id" in str(caught.value)


def test_inspect_lists_and_checks(run):
    report = json.loads(jobs.command("inspect", run, "--json").stdout)
    assert [each["step"] for each in report["checkpoints"]] == [20, 30] and not report["running"]
    assert report["tables"]["keyed adam"]["shape"] == list(shmps.load(run)["keyed adam"].weights.shape)
    damage(checkpoints(run)[0].folder / "state.safetensors")
    done = jobs.command("inspect", run)
    assert done.returncode == 1 and "state.safetensors is missing or damaged" in done.stderr
    assert "table 'fixed adam': fixed 50 x 3, Adam, 30 updates" in done.stdout and "(the model)" in done.stdout


def test_export_writes_the_weights_alone(run, tmp_path):
    assert jobs.command("export", run, "--out", tmp_path / "model").returncode == 0
    exported, model = load_file(tmp_path / "model"), shmps.load(run)
    expected = dict(model) | dict(zip(("keyed adam.ids", "keyed adam"), model["keyed adam"], strict=True))
    assert bits(exported) == bits(expected)
    for target in (run / "run.json", tmp_path / "no" / "folder"):
        done = jobs.command("export", run, "--out", target)
        assert done.returncode == 1 and done.stderr.count("\n") == 1


def test_the_library_reads_what_is_written_in_pieces(tmp_path):
    wide = np.random.default_rng(0).random((400_001, 7), "f4")
    tensors = {"odd": wide[0, :3], "ids": np.arange(5, dtype="u8"), "strided": wide[:, 1:4], "whole": wide}
    tensors |= {"scalar": np.array(3, "f4"), "empty": wide[:0], 'ü"': np.arange(9, dtype="u4")[::2]}
    assert write_tensors(tmp_path / "file", tensors) == file_digest(tmp_path / "file")
    np.testing.assert_equal(load_file(tmp_path / "file"), tensors)


def test_worker_state_keeps_its_types():
    state = {1: (2**100, {"a"}, b"\xff"), "dict": [None, float("inf"), np.float32(2), np.arange(6).reshape(2, 3).T]}
    assert repr(plain.loads(plain.dumps(state))) == repr(state)
    with pytest.raises(shmps.InputError, match="it holds a PosixPath"):
        plain.dumps({"path": Path()})
