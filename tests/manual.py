import contextlib
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def run_commands(page, folder):
    """Runs the lines of a page's shell blocks that call shmps, and gives all that they print."""
    blocks = re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.splitlines() if line.startswith("shmps ")]
    script = f'shmps() {{ "{sys.executable}" -m shmps_cli "$@"; }}\n' + "\n".join(lines)
    return subprocess.check_output(["sh", "-ec", script], cwd=folder, text=True)


def run_examples(page, folder):
    """Runs a page's Python blocks one after another, as a notebook would, and gives their names."""
    names = {"__name__": "__main__"}
    with contextlib.chdir(folder):
        for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
            exec(compile(block, page, "exec"), names)
    return names
