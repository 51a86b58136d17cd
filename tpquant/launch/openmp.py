"""The user's OpenMP settings. The runtime reads them once, when torch is imported."""

import ctypes
import os
import sys
from pathlib import Path


def wanted_threads() -> int | None:
    """Returns the thread count that the user has set, if any."""
    count = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return None if not count.isdecimal() or _is_torchruns_default(count) else int(count) or None


def forbids_binding() -> bool:
    return os.environ.get("OMP_PROC_BIND", "").strip().lower() == "false"


def places() -> list[set[int]]:
    """Returns the sets of CPUs that OpenMP binds this process's threads to. If it binds none, there are none."""
    runtime = ctypes.CDLL(None)
    if sys.platform != "linux" or not hasattr(runtime, "omp_get_proc_bind") or not runtime.omp_get_proc_bind():
        return []
    found = []
    for place in range(runtime.omp_get_num_places()):
        cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cpus)
        found.append(set(cpus))
    return found


def confined_to(cpus: set[int]) -> dict[str, str]:
    """Returns the settings under which a new process binds its threads only to these CPUs, or with none, not at all."""
    kept = [",".join(map(str, sorted(place & cpus))) for place in places() if place & cpus]
    return {"OMP_PLACES": ",".join(f"{{{place}}}" for place in kept)} if kept else {"OMP_PROC_BIND": "false"}


def _is_torchruns_default(count: str) -> bool:
    """Returns whether `OMP_NUM_THREADS` is only torchrun's default.

    torchrun sets 1 where the user set nothing. Linux still shows the environment that torchrun was started with.
    """
    if count != "1" or "TORCHELASTIC_RUN_ID" not in os.environ or sys.platform != "linux":
        return False
    return b"\0OMP_NUM_THREADS=" not in b"\0" + Path(f"/proc/{os.getppid()}/environ").read_bytes()
