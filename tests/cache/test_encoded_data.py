import gzip
import os
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import pytest

from shmps.cache import folder
from shmps.data import KERNELS, DataSettings, Feed, contents, feed, infer, open_dataset, parquet
from shmps.data.encoder import Encoder
from shmps.data.spool import Spool
from shmps.kernels import build

TEXT = "a,b,y\n" + "".join(f"w{n % 50},{n * 0.37:.2f},{n % 3 % 2}\n" for n in range(3000))


@pytest.fixture(autouse=True, params=["resident", "streamed"])
def regime(request, monkeypatch, tmp_path):
    build(KERNELS)
    monkeypatch.setenv("SHMPS_CACHE_DIR", str(tmp_path / "cache"))
    if request.param == "streamed":
        monkeypatch.setattr(feed, "_MOST_RESIDENT_FEATURES", 0)


def read(path, caching, **settings):
    with open_dataset(path, DataSettings(**settings), caching=caching) as data:
        feeds = [Feed(data, rank=rank, count=2, batch_size=100, holdout=0.1) for rank in range(2)]
        runs = [(batch for batch, _ in one.batches(epoch)) for epoch in range(2) for one in feeds]
        runs += [*(one.held_out() for one in feeds), data.batches()]
        return data.fingerprint(), [[array.tobytes() for array in batch] for run in runs for batch in run]


def test_a_hit_reads_no_text_and_gives_the_bits_of_a_miss(tmp_path, monkeypatch):
    path = tmp_path / "data.csv.gz"
    path.write_bytes(gzip.compress(TEXT.encode()))
    expected = read(path, "off")
    assert read(path, "fill") == expected
    for part in sorted(Path(folder.path()).glob("*/*"))[::2]:
        part.write_bytes(part.read_bytes()[:-9])
    assert read(path, "fill") == expected
    for owner, name in ((Encoder, "append"), (Spool, "open"), (infer, "infer_schema")):
        monkeypatch.delattr(owner, name)
    assert read(path, "use") == expected


@pytest.mark.parametrize("settled", [5, -5])
def test_another_setting_or_an_edit_that_keeps_size_and_time_misses(tmp_path, monkeypatch, settled):
    monkeypatch.setattr(contents, "_QUICK_BYTES", 0)
    monkeypatch.setattr(contents, "_SETTLED_SECONDS", settled)
    path = tmp_path / "data.csv"
    path.write_text(TEXT)
    first, status = read(path, "fill"), path.stat()
    assert any(Path(folder.path()).glob("digest-*")) == (settled < 0)
    assert first != read(path, "fill", categorical=("b",)) == read(path, "off", categorical=("b",))
    path.write_text(TEXT.replace("w7,", "v7,", 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    edited = read(path, "fill")
    assert edited[0] != first[0] and edited[1] != first[1]
    assert edited == read(path, "off")


def test_a_parquet_hit_converts_nothing_and_a_rewritten_file_misses(tmp_path, monkeypatch):
    path = tmp_path / "data.parquet"
    for text in (TEXT, TEXT.replace("w7,", "v7,", 1)):
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(pyarrow.py_buffer(text.encode())), path)
        expected = read(path, "off")
        assert read(path, "fill") == expected
    for owner, name in ((Encoder, "append"), (parquet, "write_as_text"), (infer, "infer_schema")):
        monkeypatch.delattr(owner, name)
    assert read(path, "use") == expected
