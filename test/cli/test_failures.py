"""Whatever goes wrong, the whole run ends, says why once, and leaves nothing behind."""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import crashes
from support.helpers import MLP, assert_same_state
from support.processes import eventually, is_alive
from support.ranks import PROCESSES
from support.selection import quick_and_slow

import tpquant

PROMPT_END = 30  # seconds


@pytest.fixture(autouse=True)
def no_segment_is_left():
    before = set(os.listdir("/dev/shm"))
    yield
    assert {name for name in os.listdir("/dev/shm") if not name.startswith("sem.")} <= before


@pytest.fixture
def checkpoint(tmp_path):
    tpquant.save(MLP(8, 16), tmp_path / "model")
    return tmp_path / "model"


@contextlib.contextmanager
def running(target, *arguments):
    process = PROCESSES.Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def failed_run(stage, how, checkpoint, **environment):
    log, work = checkpoint.with_name("log"), functools.partial(crashes.life_cycle, stage, how, checkpoint)
    with running(crashes.launch, work, environment, log) as launcher:
        launcher.join(PROMPT_END)
        assert launcher.exitcode == 1
    assert_same_state(tpquant.load(checkpoint, model=MLP(8, 16)).state_dict(), MLP(8, 16).state_dict())
    (line,) = log.read_text().splitlines()
    return line


@pytest.mark.parametrize(
    ("stage", "how", "shared_memory"),
    quick_and_slow(
        [
            ("load", "raise", "1"),
            ("collective", "kill", "1"),
            ("collective", "kill", "0"),
            ("collective", "raise", "1"),
            ("save", "kill", "1"),
            ("save", "raise", "0"),
        ],
        itertools.product(["load", "collective", "save"], ["kill", "raise"], ["1", "0"]),
    ),
)
def test_a_failing_rank_ends_the_run(stage, how, shared_memory, checkpoint):
    rank = int(stage != "save")
    expected = f"rank {rank} ended with SIGKILL" if how == "kill" else f"on rank {rank}: the disk is on fire"
    assert failed_run(stage, how, checkpoint, TPQUANT_SHARED_MEMORY=shared_memory) == f"error: {expected}"


@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_a_stalled_rank_ends_it_at_the_timeout(shared_memory, checkpoint):
    line = failed_run("collective", "stall", checkpoint, TPQUANT_SHARED_MEMORY=shared_memory, TPQUANT_TIMEOUT="3")
    assert "timed out" in line.lower()


def test_under_torchrun_the_first_error_is_shown_once(checkpoint):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    result = subprocess.run(
        [*torchrun, crashes.__file__, "collective", "raise", checkpoint], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    assert [line for line in result.stderr.splitlines() if line.startswith("error")] == [
        "error: on rank 1: the disk is on fire"
    ]


def test_with_no_launcher_a_waiting_rank_notices_that_its_peer_was_killed(tmp_path):
    errors = PROCESSES.Queue()
    first, second = (running(crashes.sum_until_rank_1_is_killed, rank, tmp_path, errors) for rank in range(2))
    with first, second:
        assert "another rank has exited" in errors.get(timeout=PROMPT_END)


@contextlib.contextmanager
def endless_job(folder):
    """The launcher, and its ranks once they are summing."""
    folder.mkdir()
    with running(crashes.launch, functools.partial(crashes.sum_forever, folder), {}, folder / "log") as launcher:
        eventually(lambda: len(list(folder.glob("*.pid"))) == 3)
        yield launcher, [psutil.Process(int(file.stem)) for file in folder.glob("*.pid")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_ending_the_launcher_leaves_no_rank(number, tmp_path):
    with endless_job(tmp_path / "job") as (launcher, ranks):
        for pid in [launcher.pid, *(rank.pid for rank in ranks if number == signal.SIGINT)]:  # Ctrl-C reaches all
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        launcher.join(PROMPT_END)
        assert launcher.exitcode
        eventually(lambda: not any(map(is_alive, ranks)))


def test_two_jobs_do_not_collide_and_listen_on_loopback_alone(tmp_path):
    with endless_job(tmp_path / "one") as (first, ranks), endless_job(tmp_path / "another") as (second, _):
        sockets = [socket for process in (psutil.Process(first.pid), *ranks) for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        for name, launcher in (("one", first), ("another", second)):
            (tmp_path / name / "stop").touch()
            launcher.join(PROMPT_END)
            assert launcher.exitcode == 0
