import collections
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from jupyter_client.manager import start_new_kernel
from support.processes import eventually, is_alive

import tpquant

Report = collections.namedtuple("Report", "rank total noise gradient")


def report(mesh, x, scale):
    total = tpquant.comm.all_reduce(x * scale(mesh.get_local_rank()), mesh)
    total.sum().backward()
    return Report(mesh.get_local_rank(), total.detach(), torch.rand(3), x.grad)


def test_each_rank_returns_its_result(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY")  # so that ranks spin, as users' do
    before = psutil.Process().children()
    first, second = tpquant.spawn(report, 2, torch.ones(2, requires_grad=True), lambda rank: rank + 1.0)
    assert isinstance(first, Report) and (first.rank, second.rank) == (0, 1)
    assert first.total.tolist() == second.total.tolist() == [3, 3]
    assert (first.gradient.tolist(), second.gradient.tolist()) == ([1, 1], [2, 2])
    assert torch.equal(first.noise, second.noise)
    assert psutil.Process().children() == before


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("it holds a lock")
        self.lock = threading.Lock()


def fail_on_rank_1(mesh, how):
    if mesh.get_local_rank() == 1:
        if how == "unpicklable":
            raise Unpicklable
        return {
            "exit": lambda: sys.exit(3),
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "nest": lambda: tpquant.spawn(print, 1),
            "return a lock": threading.Lock,
            "return early": lambda: None,
        }[how]()
    return tpquant.comm.all_reduce(torch.ones(1), mesh)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("unpicklable", "on rank 1: Unpicklable: it holds a lock"),
        ("exit", "on rank 1: SystemExit: 3"),
        ("kill", "rank 1 ended with SIGKILL"),
        ("nest", "cannot start ranks of its own"),
        ("return a lock", "cannot pickle"),
        ("return early", "closed by peer|reset by peer"),
    ],
)
def test_any_failure_ends_all_ranks(how, message):
    before = psutil.Process().children()
    with pytest.raises((RuntimeError, TypeError), match=message):
        tpquant.spawn(fail_on_rank_1, 2, how)
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((2, print), {}, "a function and then the number"),
        ((print, 0), {}, "ranks must be"),
        ((print, "2"), {}, "ranks must be"),
        ((print, 2), {"threads": 0}, "threads must be"),
        ((print, 2), {"device": "gpu"}, "device must be"),
        ((print, 2, threading.Lock()), {}, "cannot pickle"),
    ],
)
def test_bad_arguments_start_nothing(arguments, options, message, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises((TypeError, ValueError), match=message):
        tpquant.spawn(*arguments, **options)


CELL = """
import pathlib, subprocess, time, torch, tpquant
torch.ones(999, 999) @ torch.ones(999, 999)  # a fork would now hang

class Oops(KeyError):
    pass

def work(mesh, what):
    total = tpquant.comm.all_reduce(torch.ones(999, 999) @ torch.ones(999), mesh)
    if what == "raise" and mesh.get_local_rank() == 1:
        raise Oops("planted")  # quoted from the cell
    if what == "sleep":
        subprocess.Popen(["sleep", "600"])
        pathlib.Path(f"sleeping {mesh.get_local_rank()}").touch()
    time.sleep(0 if what == "return" else 600)
    return total[0].item()
"""


def test_in_a_jupyter_kernel(tmp_path):
    manager, client = start_new_kernel(startup_timeout=200, cwd=tmp_path)
    kernel = psutil.Process(manager.provisioner.pid)

    def run(code):
        return client.execute(code, reply=True, timeout=300)["content"]

    try:
        assert run(CELL + "assert tpquant.spawn(work, 2, 'return') == [1998, 1998]")["status"] == "ok"
        failed = run("tpquant.spawn(work, 2, 'raise')")
        assert failed["ename"] == "Oops"
        shown = "".join(failed["traceback"])
        assert "on rank 1" in shown and "# quoted from the cell" in shown
        assert not kernel.children()

        client.execute("tpquant.spawn(work, 2, 'sleep')")
        eventually(lambda: len(list(tmp_path.glob("sleeping *"))) == 2, seconds=200)
        started = kernel.children(recursive=True)
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
        assert len(started) == 4
        eventually(lambda: not any(map(is_alive, started)))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
