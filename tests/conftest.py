import pytest
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def seeded():
    # Also loads torch before pytester runs, which would otherwise unload it after each inner run.
    import torch
    import torch._dynamo

    import pytest_torchmem.profilers  # noqa: F401

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    from tests.support.ranks import Ranks

    ranks = Ranks(tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.close()
