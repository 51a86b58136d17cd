import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

from ranks import Pool

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def pool():
    ranks = Pool()
    yield ranks
    ranks.stop()


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
