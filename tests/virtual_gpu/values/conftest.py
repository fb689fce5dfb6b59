import pytest


@pytest.fixture
def reads(monkeypatch):
    """The lines that have read a made-up value, which the plugin then does not hear of."""
    from pytest_torchmem.virtual_gpu.values.kernels import VirtualValues

    lines = []
    # A property of the class wins over the attribute of its one instance.
    monkeypatch.setattr(
        VirtualValues, "on_made_up_read", property(lambda _: lines.append), raising=False
    )
    return lines


@pytest.fixture
def all_true(reads):
    yield
    assert reads == []
