"""The suite's own guards: a test cannot drop out of CI unnoticed."""

import subprocess
import sys

from support.selection import quick_and_slow

SKIPS = """
import pytest
from support.selection import Needs

def test_listed():
    Needs.GPU.skip()

def test_unlisted():
    pytest.skip("the reference did not build")

@pytest.mark.skipif(True, reason="some day")
def test_marked():
    pass
"""


def test_only_a_listed_reason_may_skip_a_test_or_a_module(tmp_path):
    (tmp_path / "test_skips.py").write_text(SKIPS)
    (tmp_path / "test_import.py").write_text("import pytest\npytest.importorskip('a_missing_dev_dependency')")
    options = ["-q", "-p", "support.selection", "--disable-plugin-autoload", "--continue-on-collection-errors"]
    result = subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "1 failed, 1 skipped, 2 errors" in result.stdout, result.stdout


def test_quick_cases_do_not_depend_on_the_order_of_the_others():
    for cases in (["a", "b", ("c", 1)], [("c", 1), "b", "a"]):
        quick, *slow = quick_and_slow(["b"], cases)
        assert quick == "b" and {case.values for case in slow} == {("a",), ("c", 1)}
        assert [mark.name for case in slow for mark in case.marks] == ["slow", "slow"]
