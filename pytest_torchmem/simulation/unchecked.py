"""Names the operators whose memory on CUDA we may have wrong."""

import torch

from pytest_torchmem import notes
from pytest_torchmem.analysis.origins import SequenceMap
from pytest_torchmem.events import SourceLine
from pytest_torchmem.recording.tracing.frames import running_line
from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.recording.tracking.storages import size_of
from pytest_torchmem.simulation.fake.call_stack import place_of
from pytest_torchmem.simulation.fake.dispatch_mode import OperatorCall
from pytest_torchmem.simulation.kernels.checked import UNCHECKED_GRADIENTS, is_checked
from pytest_torchmem.torch_compat.autograd import latest_sequence, running_node
from pytest_torchmem.torch_compat.dispatcher import only_changes_views
from pytest_torchmem.torch_compat.distributed import COLLECTIVE_NAMESPACES

LARGE = 2**20


class UncheckedOperators:
    """Is shown each operator that runs. One in a backward pass gets the line of its forward."""

    def __init__(self) -> None:
        self._lines: SequenceMap[SourceLine | None] = SequenceMap()
        self._sequence = -1

    def note_for(self, call: OperatorCall) -> notes.Note | None:
        node = running_node()
        if node is None and (sequence := latest_sequence()) > self._sequence:
            self._sequence = sequence
            self._lines.record(sequence, running_line())
        is_wrapper = call.name.startswith("higher_order::")
        if only_changes_views(call.operator) and not is_wrapper:
            return None
        if call.name.startswith(COLLECTIVE_NAMESPACES):  # They have a note of their own.
            return None
        large = list(filter(_is_large, call.tensors))
        if not large and not any(map(_is_large, tensors_in(call.result))):
            return None
        if node and node.name in UNCHECKED_GRADIENTS:
            name = node.name
        elif is_checked(call.operator, call.args, call.kwargs, large):
            return None
        else:
            name = call.name
        line = (node and self._lines.at(node.sequence)) or running_line()
        return notes.UNCHECKED_OPERATOR.format(operator=name, line=place_of(line))


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and size_of(tensor) >= LARGE
