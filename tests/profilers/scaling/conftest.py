import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_collections():
    """A collection between two calls would otherwise walk all that the suite has imported."""
    gc.freeze()
    yield
    gc.unfreeze()
