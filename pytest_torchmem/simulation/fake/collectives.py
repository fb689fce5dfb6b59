"""The bytes that an operator hands to other ranks."""

from pytest_torchmem.recording.distributed.collectives import is_input, sends
from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.simulation.fake.dispatch_mode import OperatorCall
from pytest_torchmem.torch_compat.dispatcher import named_arguments
from pytest_torchmem.torch_compat.distributed import COLLECTIVE_NAMESPACES


def bytes_sent(call: OperatorCall) -> int | None:
    """The size of a collective's inputs; ``None`` for any other operator."""
    if not (call.name.startswith(COLLECTIVE_NAMESPACES) and sends(call.name)):
        return None
    arguments = named_arguments(call.operator, call.args, call.kwargs)
    inputs = [value for key, value in arguments.items() if is_input(key)]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(inputs))
