import contextlib
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def run_examples(page, folder):
    """Runs a page's Python blocks one after another, as a notebook would, and gives their names."""
    names = {"__name__": "__main__"}
    with contextlib.chdir(folder):
        for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
            exec(compile(block, page, "exec"), names)
    return names
