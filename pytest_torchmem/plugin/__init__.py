"""The pytest entry point. pytest loads it in every run, so it imports as little as it can."""

import pytest

from pytest_torchmem.multiprocess.ranks import launched_rank
from pytest_torchmem.plugin.fixture import torchmem
from pytest_torchmem.plugin.lazy_loader import LazyLoader, register_markers
from pytest_torchmem.plugin.options import OPTIONS, pytest_addoption, read_options

__all__ = ["pytest_addoption", "pytest_configure", "torchmem"]


def pytest_configure(config: pytest.Config) -> None:
    register_markers(config)
    options = config.stash[OPTIONS] = read_options(config)
    loader = LazyLoader(config, options)
    config.pluginmanager.register(loader, "torchmem-loader")
    if options.compare or launched_rank():
        loader.load()
