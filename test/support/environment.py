"""Environment variables for the tests and all that they start. Import this before torch, which reads them."""

import os
from pathlib import Path

# Two workers and their ranks share the cores, so a thread that spins while it waits takes another's time.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Otherwise each process that compiles first builds a probe, and imports torch in another process to load it.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# TRL reports each trainer that is made to the Hub.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# So that the processes that tests start can import `support` too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))

import torch

if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported
