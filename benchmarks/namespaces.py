"""Two hosts on one Linux machine: network namespaces joined by a cable, each with its own /dev/shm. Needs root."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

_ADDRESSES = "192.0.2.1", "192.0.2.2"
_CABLE = "cable"


def _ip(*arguments: str) -> str:
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def available() -> bool:
    return (
        bool(shutil.which("ip") and shutil.which("unshare"))
        and not subprocess.run(
            ["unshare", "--net", "--mount", "ip", "link", "add", "type", "veth"], capture_output=True
        ).returncode
    )


def _end(process: subprocess.Popen) -> None:
    process.terminate()  # so that torchrun ends its ranks
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    process.kill()
    process.wait()


class Hosts:
    def __init__(self, names: list[str]) -> None:
        self._names = names

    def limit(self, rate: str) -> None:
        """For each direction, as `tc` takes it: "100mbit"."""
        for name in self._names:
            shaping = "tbf", "rate", rate, "burst", "32kb", "latency", "200ms"
            _ip("netns", "exec", name, "tc", "qdisc", "replace", "dev", _CABLE, "root", *shaping)

    def torchrun(
        self, ranks: tuple[int, int], *arguments: object, timeout: float = 240
    ) -> list[subprocess.CompletedProcess]:
        """Runs one job, with this many ranks on each host."""
        with contextlib.ExitStack() as stack:
            started = []
            for index, (name, count) in enumerate(zip(self._names, ranks)):
                command = ["ip", "netns", "exec", name, "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
                command += [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={index}"]
                command += [f"--nproc-per-node={count}", f"--master-addr={_ADDRESSES[0]}", *map(str, arguments)]
                out, err = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
                environment = os.environ | {"GLOO_SOCKET_IFNAME": _CABLE, "OMP_NUM_THREADS": "1"}
                process = subprocess.Popen(command, stdout=out, stderr=err, env=environment)
                stack.callback(_end, process)
                started.append((process, out, err))
            deadline = time.monotonic() + timeout
            # Once one host has failed, the other's torchrun may wait for it for minutes.
            while None in (codes := [process.poll() for process, *_ in started]) and not any(codes):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)
            results = []
            for process, out, err in started:
                _end(process)
                out.seek(0), err.seek(0)
                results.append(subprocess.CompletedProcess(process.args, process.returncode, out.read(), err.read()))
            return results


@contextlib.contextmanager
def two_hosts() -> Iterator[Hosts]:
    names = [f"tpquant-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _ip("link", "add", _CABLE, "netns", names[0], "type", "veth", "peer", "name", _CABLE, "netns", names[1])
        for name, address in zip(names, _ADDRESSES):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", _CABLE)
            for link in (_CABLE, "lo"):
                _ip("-n", name, "link", "set", link, "up")
        yield Hosts(names)


def bytes_sent() -> int:
    """What the calling host has put on the cable so far."""
    return json.loads(_ip("-json", "-stats", "link", "show", _CABLE))[0]["stats64"]["tx"]["bytes"]
