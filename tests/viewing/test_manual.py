import re

import numpy as np

from tests.manual import DOCS, run_commands, run_examples


def test_the_readme_works_as_written(tmp_path, capsys):
    sites = np.random.default_rng(0).integers(20, size=2000)
    rows = "site,clicked\n" + "".join(f"s{site},{int(site < 8)}\n" for site in sites)
    for name in ("clicks.csv", "test.csv", "today.csv"):
        (tmp_path / name).write_text(rows)
    assert re.search(r"AUC +1\n", run_commands("../README.md", tmp_path))
    assert np.array_equal(np.loadtxt(tmp_path / "scores.txt") > 0.5, sites < 8) and (tmp_path / "page.html").exists()
    run_examples("../README.md", tmp_path)
    np.testing.assert_allclose(np.array(capsys.readouterr().out.strip("[]\n").split(), float), np.ones(20), atol=1e-3)


def test_links_lead_somewhere():
    for page in (*DOCS.glob("*.md"), DOCS.parent / "README.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings], (page.name, anchor)
