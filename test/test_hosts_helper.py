import pytest
from support.hosts import run_python

STUCK_RANKS = """
import os, time
def stuck_in_a_collective():
    time.sleep(60)
for rank in range(2):
    if not os.fork():
        stuck_in_a_collective()
os.wait()
"""


def test_a_timeout_prints_each_ranks_stack():
    with pytest.raises(pytest.fail.Exception, match="did not end") as failure:
        run_python("-c", STUCK_RANKS, timeout=1.5)
    assert str(failure.value).count("in stuck_in_a_collective") == 2
