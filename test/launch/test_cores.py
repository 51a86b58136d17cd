import json
import math
import os
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from tpquant.launch import cores


def two_sockets(root):
    """Eight cores of two threads each, numbered as Linux does: alternating nodes, siblings eight apart."""
    for cpu in range(16):
        (root / f"cpu{cpu}/topology").mkdir(parents=True)
        (root / f"cpu{cpu}/node{cpu % 2}").mkdir()
        (root / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    return cores.cores_by_node(set(range(16)), root)


def test_ranks_get_whole_cores_of_one_node(tmp_path):
    nodes = two_sockets(tmp_path)
    assert cores.shares(nodes, 3) == [[[0, 8], [2, 10]], [[4, 12], [6, 14]], [[1, 9], [3, 11], [5, 13], [7, 15]]]
    assert [len(share) for share in cores.shares(nodes, 1)] == [8]
    assert cores.shares(nodes, 9) == [[]] * 9


@pytest.mark.parametrize(
    ("environment", "quota", "option", "pinned", "threads"),
    [
        ({}, math.inf, None, True, 4),
        ({}, 5.0, None, True, 2),
        ({}, 0.5, None, True, 1),
        ({"OMP_NUM_THREADS": "1"}, math.inf, None, True, 1),
        ({"OMP_NUM_THREADS": "3,2"}, 2.0, None, True, 3),
        ({"OMP_NUM_THREADS": "1"}, math.inf, 2, True, 2),
        ({"OMP_NUM_THREADS": "6"}, math.inf, None, False, 6),
        ({"OMP_NUM_THREADS": ""}, math.inf, None, True, 4),
        ({"OMP_PROC_BIND": "FALSE"}, math.inf, None, False, 4),
        ({"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "none"}, math.inf, None, True, 4),  # not the user's
    ],
)
def test_rank_1_of_2_on_eight_cores(environment, quota, option, pinned, threads, tmp_path):
    with (
        mock.patch.object(cores, "cores_by_node", return_value=two_sockets(tmp_path)),
        mock.patch.object(cores.resources, "cpu_quota", return_value=quota),
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch("pathlib.Path.read_bytes", return_value=b"HOME=/\0"),  # what torchrun was started with
        mock.patch("os.sched_getaffinity", return_value=set(range(16))),
        mock.patch("os.sched_setaffinity") as pin,
        mock.patch("torch.set_num_threads") as set_threads,
    ):
        cores.claim(1, 2, option)
    assert set(pin.call_args.args[1] if pin.called else range(16)) == set(range(1, 16, 2) if pinned else range(16))
    set_threads.assert_called_once_with(threads)


REPORT = """
import json, os, torch
from tpquant.comm.group import exchange, group_of
from tpquant.launch import launcher, torchrun

def observe(mesh):
    torch.ones(1 << 20).sum()
    return exchange([sorted(os.sched_getaffinity(0)), torch.get_num_threads()], group_of(mesh))

torchrun.restart_on_own_places()
if report := launcher.run(observe, 2):
    print(json.dumps(report))
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


@pytest.mark.parametrize(
    ("starter", "environment"),
    [
        pytest.param([], {"OMP_PROC_BIND": "true"}, id="bound"),
        pytest.param([], {}, id="default", marks=pytest.mark.slow),
        pytest.param([], {"OMP_PLACES": "threads"}, id="places", marks=pytest.mark.slow),
        pytest.param(TORCHRUN, {"OMP_PROC_BIND": "true"}, id="torchrun", marks=pytest.mark.slow),
    ],
)
def test_real_ranks_get_cores_of_their_own(starter, environment, tmp_path):
    (script := tmp_path / "report.py").write_text(REPORT)
    environment = os.environ | environment | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *starter, script], env=environment, capture_output=True, timeout=200)
    assert result.returncode == 0, result.stderr.decode()
    (first, threads), (second, _) = json.loads(result.stdout)
    assert threads == 1
    assert set(first).isdisjoint(second) == (psutil.cpu_count(logical=False) > 1)
