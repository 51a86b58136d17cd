import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.ranks import on_ranks

import tpquant

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"(?s)```python\n(.*?)```")
PAGES = [path.name for path in sorted(ROOT.glob("docs/*.md")) if EXAMPLE.search(path.read_text())]


@on_ranks(2)
@pytest.mark.parametrize("page", PAGES)
def test_examples_run(mesh, page, tmp_path):
    """Examples take `mesh` and a scratch `folder` as given, and assert their own results."""
    for example in EXAMPLE.findall((ROOT / "docs" / page).read_text()):
        assert "assert" in example
        exec(example, {"mesh": mesh, "folder": tmp_path})


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_is_documented():
    page = (ROOT / "docs/api.md").read_text()
    in_code = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", page))))  # "load" in a sentence does not count
    assert {*tpquant.__all__, *tpquant.comm.__all__, *tpquant.styles.__all__} - in_code == set()


def test_the_readme_example(tmp_path):
    (example,) = EXAMPLE.findall((ROOT / "README.md").read_text())
    (script := tmp_path / "example.py").write_text(example)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=400)
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr
    assert "Warning" not in result.stderr
