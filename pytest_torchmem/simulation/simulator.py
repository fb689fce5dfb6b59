"""Sets a simulation up, and puts torch back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar
from unittest.mock import patch

from pytest_torchmem.gpus import Gpu
from pytest_torchmem.recording.garbage_collection import pause_gc
from pytest_torchmem.simulation.event_router import EventRouter
from pytest_torchmem.simulation.fake.restore_state import clear_leaked_fakes
from pytest_torchmem.simulation.memory.simulated_gpu import SimulatedGpu
from pytest_torchmem.simulation.patches import autocast, saving, torch_cuda
from pytest_torchmem.simulation.patches.libraries import LibraryPatches, without_compilers
from pytest_torchmem.simulation.patches.loading import Loading
from pytest_torchmem.simulation.patches.patcher import Patcher
from pytest_torchmem.simulation.patches.process_group import init_fake_process_group
from pytest_torchmem.simulation.patches.tensor_methods import TensorMethods
from pytest_torchmem.simulation.simulation_mode import SimulationMode
from pytest_torchmem.torch_compat.modes import lifting_on_the_cpu, quiet_fake_tensors


class Simulator:
    """The parts of one ``simulate`` block. It patches torch, so only one can be ``running``."""

    running: ClassVar["Simulator | None"] = None

    def __init__(self, spec: Gpu, world_size: int) -> None:
        self.gpu = SimulatedGpu(spec)
        self.router = EventRouter(self.gpu)
        self.fit_was_checked = False
        """Whether a measurement in the block has checked for running out of memory."""
        self._world_size, self._patcher = world_size, Patcher()
        self.mode = SimulationMode(self.router, self._patcher.patch_new_imports)

    @contextmanager
    def simulating(self) -> Iterator[None]:
        with self._patcher as patcher:
            patcher.callback(clear_leaked_fakes, self.mode.fakes.mode)
            patcher.callback(self.mode.fakes.forget)
            patcher.callback(self.mode.storages.close)
            # The allocator's state carries over, so even between steps gc's timing would matter.
            patcher.callback(pause_gc())
            patcher.enter_context(without_compilers())
            patcher.enter_context(quiet_fake_tensors())
            patcher.enter_context(lifting_on_the_cpu())
            if self._world_size > 1:
                init_fake_process_group(patcher, self._world_size)
            LibraryPatches(patcher, self.router).install()
            saving.install(patcher)
            Loading().install(patcher)
            TensorMethods(self.mode).install(patcher)
            if self.gpu.is_cuda:
                torch_cuda.install(patcher, self.router)
                autocast.Autocast().install(patcher)
            patcher.enter_context(self.mode.intercepting(self.mode.composites))
            patcher.enter_context(self.mode.fakes.mode)
            patcher.enter_context(self.mode)
            patcher.enter_context(patch.object(Simulator, "running", self))
            yield
