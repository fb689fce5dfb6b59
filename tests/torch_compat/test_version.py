import importlib

import pytest
import torch

from pytest_torchmem import MeasurementError, torch_compat


def test_an_old_torch_is_named(monkeypatch, pytestconfig):
    monkeypatch.setattr(torch, "__version__", "2.8.1+cpu")
    with pytest.raises(MeasurementError, match=r"needs torch 2\.9 or later, and this is 2\.8\.1"):
        importlib.reload(torch_compat)
    monkeypatch.setattr(torch, "__version__", "2.9.0a0+git50eac81")
    oldest = importlib.reload(torch_compat).OLDEST
    assert f'"torch>={oldest}"' in (pytestconfig.rootpath / "pyproject.toml").read_text()
