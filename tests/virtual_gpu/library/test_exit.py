"""A program that ends with its backward pass ends well, though no kernel keeps it waiting."""

import pytest

from tests.virtual_gpu.library.processes import run_on_gpu

pytestmark = pytest.mark.cuda


def test_python_may_exit_before_autograds_thread_has_had_its_turn():
    output = run_on_gpu(
        """
        import torch

        def lag(gradient):
            # On one core, the main thread now takes over as soon as the pass is complete.
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))

        weight = torch.empty(8, device="cuda", requires_grad=True)
        weight.register_hook(lag)
        print("last line", flush=True)
        sys.setswitchinterval(0.5)
        sleep_with_the_gil = ctypes.PyDLL(None).usleep
        weight.sum().backward()
        sleep_with_the_gil(100_000)  # Autograd's thread asks for it meanwhile.
        """,
        before="os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
    )
    assert output == "last line"
