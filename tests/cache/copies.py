import shutil


def copy_code(cache, target):
    """Leaves out the data, and the unfinished parts that a test in another process is about to rename."""
    shutil.copytree(cache, target, ignore=shutil.ignore_patterns("batches-*", "text-*", "columns-*", "*.shmps-*"))
