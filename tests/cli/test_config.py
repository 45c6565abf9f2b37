import re
from pathlib import Path

import pytest

from shmps.config import SETTINGS, group_settings, make_tables, read_toml
from shmps.errors import InputError
from shmps.optimizers import Cosine, LazyAdam
from shmps_cli.main import launch


def flags(line):
    given = launch.make_context("launch", line.split()).params
    assert given.pop("dry_run") is False  # the command's own, and no setting
    return given


def toml(folder, text):
    (folder / "job.toml").write_text(text)
    return read_toml(str(folder / "job.toml"))


def test_flags_toml_and_keywords_are_the_same_settings(tmp_path):
    typed = flags("--train /a /b --train=/c --no-header --label 14 --ignore 1,2 --ignore 3 --batch-size 9 --from /old")
    assert typed.pop("job") is None
    text = 'train = ["/a", "/b", "/c"]\nno-header = true\nlabel = 14\nignore = [1, 2, 3]\nbatch_size = 9\nfrom = "/old"'
    keywords = {"train": [Path("/a"), "/b", "/c"], "no_header": True, "label": "14", "ignore": "1,2,3", "batch_size": 9}
    training, data, job = group_settings(typed)
    assert (training.train, data.ignore, job.start_from) == (("/a", "/b", "/c"), ("1", "2", "3"), "/old")
    assert group_settings(toml(tmp_path, text)) == (training, data, job)
    assert group_settings({**keywords, "start_from": Path("/old")}) == (training, data, job)


def test_a_job_file_after_the_training_files_is_not_one_of_them():
    assert flags("--train a.csv b,c.csv job.toml") == {"job": "job.toml", "train": ("a.csv", "b,c.csv")}


def test_paths_in_toml_are_relative_to_it(tmp_path):
    settings = toml(tmp_path, 'train = "logs/*.csv"\nout = "../run"')
    assert settings == {"train": (f"{tmp_path}/logs/*.csv",), "out": f"{tmp_path.parent}/run"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wokers = 2", "job.toml: unknown key 'wokers': did you mean 'workers'?"),
        ('epochs = "two"', "job.toml: epochs cannot be 'two'"),
        ('model = "svm"', "choose from deepfm, fm, lr, mlp"),
        ("epochs = ", "job.toml is not valid TOML"),
        ('l1 = 1\noptimizer = "adam"', "l1 and l2 need the optimizer ftrl"),
        ("learning_rate = inf", "learning_rate must be finite"),
    ],
)
def test_a_bad_job_file_is_refused_by_key(text, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        group_settings(toml(tmp_path, text))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dim": 2, "optimizer": "adamax"}, "unknown optimizer 'adamax': choose from .*[Aa]dagrad"),
        ({"dim": 2, "optimizer": {"name": "sgd", "rate": 1}}, "unknown key 'rate'"),
        ({"dim": 2, "size": 3}, "unknown key 'size'"),
        ({"rows": 3}, "shape.*dim"),
    ],
)
def test_a_bad_table_is_refused_by_name(keys, message):
    with pytest.raises(InputError, match=rf"\[tables.w\]: .*{message}"):
        make_tables({"w": keys})


def test_a_table_takes_an_optimizer_and_a_schedule_by_name():
    optimizer = {"name": "lazy_adam", "lr": {"name": "cosine", "lr": 0.1, "steps": 50}}
    table = make_tables({"w": {"dim": 2, "rows": 9, "optimizer": optimizer}})["w"]
    assert (table.dim, table.rows, table.optimizer) == (2, 9, LazyAdam(Cosine(0.1, 50)))


def test_every_setting_is_described_and_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert [name for name, setting in SETTINGS.items() if not setting.description] == []
    assert [setting.flag for setting in SETTINGS.values() if f"`{setting.flag}" not in manual] == []
