"""The functions that users call, one file or folder for each. They all import torch."""

# All at once, so that using one inside another's block imports nothing while that is measuring.
import pytest_torchmem.profilers.activations.capture
import pytest_torchmem.profilers.automatic
import pytest_torchmem.profilers.graph.profile
import pytest_torchmem.profilers.layers.profile
import pytest_torchmem.profilers.lines.profile
import pytest_torchmem.profilers.register_flops  # noqa: F401
