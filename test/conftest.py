import gc
import os
from pathlib import Path

# Two workers and their ranks share the cores, so a thread that spins while it waits takes another's time.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Otherwise each process that compiles first builds a probe, and imports torch in another process to load it.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# So that the processes that tests start can import `support` too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

from support.ranks import Pool

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.register_profile("hasty", settings.get_profile("quick"), phases=[Phase.generate])  # does not shrink
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # the collector would keep walking all that torch and transformers have imported


@pytest.fixture(scope="session")
def pool():
    ranks = Pool()
    yield ranks
    ranks.stop()


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
