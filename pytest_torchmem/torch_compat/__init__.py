"""Every private name of torch that this package uses, behind typed functions and constants.

Private ``aten`` operators are the exception: the FLOP rules and the kernels' registry name those.
tests/torch_compat fails on a torch that has moved or changed one of them.
"""

import torch

from pytest_torchmem.errors import MeasurementError

OLDEST = "2.9"

# Here, because on an older torch the modules of this package would fail obscurely. Only major and
# minor are compared, so that a vendor's build such as 2.9.0a0 passes.
if tuple(map(int, torch.__version__.split(".")[:2])) < tuple(map(int, OLDEST.split("."))):
    raise MeasurementError(
        f"pytest-torchmem needs torch {OLDEST} or later, and this is {torch.__version__}."
    )
