import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import shardloss as sl
from tests.support.ranks import Pool

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking would restart the ranks over and over
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "numba"])
def device(request):
    """Runs the test on each backend, and gives the device for its tensors."""
    with sl.use_backend(request.param):
        yield "cpu"
