"""Runs Python in new processes, with a timeout that says where each one was."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

TIMEOUT_SECONDS = 240


def run_python(*arguments, environments=({},), timeout=TIMEOUT_SECONDS):
    """Starts one process for each environment, and returns the first one's output. All must succeed."""
    shared = os.environ | {"PYTHONFAULTHANDLER": "1"}
    with contextlib.ExitStack() as stack:
        outs, errors = ([stack.enter_context(tempfile.TemporaryFile("w+")) for _ in environments] for _ in range(2))
        processes = [
            psutil.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=error, env=shared | environment)
            for out, error, environment in zip(outs, errors, environments)
        ]
        deadline = time.monotonic() + timeout
        while None in (codes := [process.poll() for process in processes]):
            if any(codes) or time.monotonic() > deadline:
                _abort_with_stacks([process for process, code in zip(processes, codes) if code is None])
                break
            time.sleep(0.05)
        if codes != [0] * len(codes):
            reports = [
                f"process {index} ended with {code}:\n{_text(errors[index])}" for index, code in enumerate(codes)
            ]
            pytest.fail("\n".join([*reports, _text(outs[0])]).replace("ended with None", "did not end"), pytrace=False)
        return _text(outs[0])


def run_as_hosts(ranks, *arguments):
    """Runs ranks that each claim a host and talk over loopback, so that NCCL lets them share the first GPU."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    environments = [shared | {"RANK": str(rank), "NCCL_HOSTID": f"host-{rank}"} for rank in range(ranks)]
    return run_python(*arguments, environments=environments)


def _abort_with_stacks(processes):
    """Ends these processes with SIGABRT, on which Python's fault handler prints every thread's stack."""
    family = [member for process in processes for member in (*process.children(recursive=True), process)]
    # All are stopped first, or a launcher would kill the other ranks as soon as one has gone.
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.suspend()
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.rlimit(psutil.RLIMIT_CORE, (0, 0))
            member.send_signal(signal.SIGABRT)
            member.resume()
            deadline = time.monotonic() + 10
            while member.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
            member.kill()
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            process.wait(10)


def _text(file):
    file.seek(0)
    return file.read()
