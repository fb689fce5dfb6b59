"""What the plugin tells the search, before torch is loaded."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from pytest_torchmem.measurement import Measurement


class HolderRequest(NamedTuple):
    """How the plugin asks for holders. It must be at once: the test's variables end with it."""

    is_needed: Callable[[Measurement], bool]
    variables: Callable[[], Mapping[str, object]]
    """Those of the test that may be on no stack, such as its fixtures."""
