import pytest
from hypothesis import settings

from pytest_torchmem.virtual_gpu.activation import active_settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_runtest_setup(item):
    if item.get_closest_marker("sweep") and "sweep" not in item.config.option.markexpr:
        pytest.skip("a long sweep: see tox.ini")
    if marker := item.get_closest_marker("cuda"):
        import torch

        is_about_it = marker.kwargs.get("virtual") or "virtual_gpu" in item.path.parts
        if is_about_it and not active_settings():
            pytest.skip("needs --torchmem-gpu=a100-80gb")
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, or --torchmem-gpu=a100-80gb")


@pytest.fixture(autouse=True)
def seeded():
    # Also loads torch before pytester runs, which would otherwise unload it after each inner run.
    import torch
    import torch._dynamo

    import pytest_torchmem.plugin.runtest
    import pytest_torchmem.plugin.session
    import pytest_torchmem.profilers  # noqa: F401

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    from tests.support.ranks import Ranks

    ranks = Ranks(tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.close()
