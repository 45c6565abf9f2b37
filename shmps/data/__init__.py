"""From the user's files to batches of feature ids.

In the launcher:

    with open_dataset(files, settings) as train:        # infers train.schema from a sample
        train.schema.describe()                         # lines for the user
        train.schema.to_json()                          # for the run; back with Schema.from_json
        train.rows                                      # an estimate, exact for small files
        train.fingerprint()                             # JSON that differs when the files do
        launch(fit, tables, args=(train,), kernels=KERNELS)     # a dataset can be pickled while it is open

In a worker:

    feed = Feed(train, rank=worker.rank, count=worker.count, batch_size=256, seed=worker.seed, holdout=0.1)
    for batch, position in feed.batches(epoch, position):       # None starts the epoch; a position is a list of ints
        ...                                                     # resuming from `position` gives the next batch
    for batch in feed.held_out():                               # this worker's part of the rows kept out of training
        ...

With a saved schema, for validation, prediction or more training:

    with reopen_dataset(files, schema, labels=False) as data:
        for result in data.map(score, threads=2):               # score(batch) runs in threads; results are in order
            ...
        for batch in data.batches(rank, count):                 # a worker's part, unshuffled
            ...

With `skip_bad_rows`, `data.report_skipped()` has the count for the user.

Either takes `caching="use"` to read what the cache has, or `"fill"` to store its batches too. The batches are the same.

Names are imported on first use, so that the command line can read the settings without loading NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shmps.data.batch import Batch
    from shmps.data.dataset import KERNELS, Dataset
    from shmps.data.feed import Feed
    from shmps.data.opening import open_dataset, reopen_dataset
    from shmps.data.schema import Schema
    from shmps.data.settings import DataSettings

__all__ = ["KERNELS", "Batch", "DataSettings", "Dataset", "Feed", "Schema", "open_dataset", "reopen_dataset"]

_MODULES = {"Batch": "batch", "DataSettings": "settings", "Feed": "feed", "Schema": "schema"}
_MODULES |= {"open_dataset": "opening", "reopen_dataset": "opening"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'dataset')}"), name)
