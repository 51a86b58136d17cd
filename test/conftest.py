import support.environment  # noqa: F401

# isort: split
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from support.ranks import Pool, freeze_imports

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


@pytest.fixture(scope="session")
def pool():
    ranks = Pool()
    yield ranks
    ranks.stop()


@pytest.fixture(autouse=True)
def fresh_state():
    freeze_imports()
    torch.manual_seed(0)
    torch.compiler.reset()
