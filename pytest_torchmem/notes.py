"""Every note, declared once. A note tells the user why a figure may be wrong, and what to do.

Only ``fits`` merely informs. Codes are public, since ``--torchmem-notes`` takes them: never
rename or remove one. A test checks that docs/notes.md lists each.
"""


class Note(str):
    """A note's message, with its stable ``code``. Recorders also send notes as events."""

    code: str

    def __new__(cls, message: str, code: str = "") -> "Note":
        note = super().__new__(cls, message)
        note.code = code
        return note

    def format(self, *args: object, **details: object) -> "Note":
        """The same note, with its ``{placeholders}`` filled in."""
        return Note(super().format(*args, **details), self.code)


NOTES: dict[str, Note] = {}
"""By code."""
WORTH_A_NOTE = 2**20
"""Memory that a figure leaves out by design gets a note only if it is more bytes than this."""


def with_code(note: str) -> str:
    """A note as output shows it. A `Measurement` that was built by hand may hold plain strings."""
    return f"{note} [{note.code}]" if isinstance(note, Note) else note


def _declare(code: str, text: str, remedy: str = "") -> Note:
    return NOTES.setdefault(code, Note(f"{text} {remedy}".rstrip(), code))


# Any measurement

OTHER_THREADS = _declare(
    "other-threads",
    "Other threads may have used tensors in the block. Their memory and FLOPs may be missing.",
    "Measure on the thread that does the work.",
)
EXCEPTION = _declare(
    "exception",
    "The block raised an exception, so the figures cover only the part that ran.",
    "Catch it inside the block if it is expected.",
)
TRACER_REPLACED = _declare(
    "tracer-replaced",
    "Something called sys.settrace inside the block. Modules, optimizers and backward passes after "
    "that were missed, so any figure may be too low.",
    "Run it without the debugger or tracer.",
)
COLD_COMPILE = _declare(
    "cold-compile",
    "torch.compile compiled inside the block. The compiler's own work is left out, but a warm call "
    "may give other figures.",
    "Run the step once before measuring, or use measure_steps.",
)
INDUCTOR = _declare(
    "inductor",
    "Code compiled by Inductor ran. Matrix products that it fused are missing from flops, and its "
    "work is not split by layer.",
    "Measure the uncompiled model for those.",
)
UNCOUNTED_FLOPS = _declare(
    "uncounted-flops",
    "flops leaves out {operators}, for lack of a FLOP rule.",
    "Add one with register_flops.",
)
KEPT_ALIVE = _declare(
    "kept-alive",
    "Counting FLOPs keeps the tensors of torch.func transforms and compressed sparse layouts "
    "alive, so memory figures may be too high.",
    "Use measure(flops=False) for exact ones.",
)
BACKWARD_ONLY = _declare(
    "backward-only",
    "A backward pass ran, but its forward pass is older than the block. The tensors saved for it "
    "are missing from activations and peak, and flops_backward is not split by layer.",
    "Measure both passes in one block.",
)
UNTRACKED_TENSORS = _declare(
    "untracked-tensors",
    "The block used {size} of tensors that it did not allocate and that are not tracked. That is "
    "more than peak, which leaves them out.",
    "Pass them, or their module, to measure.",
)
LAZY_IMPORT = _declare(
    "lazy-import",
    "The block was the first to import {module}, which {effect}.",
    "Import it before the block.",
)
META_TENSORS = _declare(
    "meta-tensors",
    "Some tracked tensors are meta or fake tensors, which count as 0 bytes.",
    "Use simulate or profile_graph to measure a model without data.",
)
UNREADABLE_STORAGE = _declare(
    "unreadable-storage",
    "Some tracked tensors have no storage that can be read, so they count as 0 bytes.",
    "Pass the plain tensors inside them to measure as well.",
)
PACKED_WEIGHTS = _declare(
    "packed-weights",
    "Quantized modules keep their weights in packed objects, which are missing from weights.",
    "Allow for their size when you set a budget.",
)
RESIZED_STORAGE = _declare(
    "resized-storage",
    "A tracked storage was resized in place. If it was made before the block, its old memory was "
    "counted for too long, and peak may be too high.",
    "Make that tensor inside the block.",
)
GARBAGE_COLLECTED = _declare(
    "garbage-collected",
    "The process grew by gigabytes, so Python's cycle collector had to run inside the block, and "
    "it freed tensors. Memory figures may vary from run to run.",
    "Break the reference cycles that hold tensors.",
)
LARGE_WORKSPACE = _declare(
    "large-workspace",
    "Kernels took {workspace} of workspace on this machine, on top of the peak of {peak}.",
    "To limit that too, put a budget on workspace.",
)
MACHINE_DEPENDENT = _declare(
    "machine-dependent",
    "For {work}, torch picks a kernel by the {facts}, so another CPU may give other figures.",
    "Record and compare on one kind of machine, or set torch.backends.mkldnn.enabled = False.",
)
UNEVEN_GROWTH = _declare(
    "uneven-growth",
    "The steps grew memory unevenly, by {sizes}, so leak is an estimate.",
    "Raise warmup or steps.",
)
UNEVEN_PEAKS = _declare(
    "uneven-peaks",
    "The steps' {what} differ, from {sizes}. Each figure is that of its highest steady step.",
    "Let one call of step() cover a whole cycle, or raise warmup.",
)
GROWING_GRAPH = _declare(
    "growing-graph",
    "The autograd graph grows: every step's nodes are still alive, held by {holder}. They are no "
    "tensors, so leak leaves them out.",
    "Keep loss.detach() or loss.item() in place of the loss.",
)
OTHER_ENVIRONMENT = _declare(
    "other-environment",
    "The baseline was recorded with {key} {before}; this is {now}.",
    "If that moved a figure, match the baseline's environment or record the baseline again.",
)
OLDER_RELEASE = _declare(
    "older-release",
    "An older release of pytest-torchmem recorded the baseline, so our corrections since then, and "
    "not your change, may have moved it: {corrections}.",
    "If it also moves without your change, we are the cause: accept it with --torchmem-update.",
)

# measure_scaling

ESTIMATED_GROWTH = _declare(
    "estimated-growth", "Predictions of {figures} are estimates, because {reason}.", "{remedy}"
)

# CUDA

CUDA_UNVERIFIED = _declare(
    "cuda-unverified",
    "Measuring CUDA memory has not been checked on a real GPU.",
    "Compare peak + workspace with torch.cuda.max_memory_allocated() before you rely on it.",
)
CUDA_HISTORY_OFF = _declare(
    "cuda-history-off",
    "CUDA's memory history was switched off or cut short in the block, so some tensors count at "
    "their rounded size. Memory figures may be too high, and may depend on earlier tests.",
    "Leave the history on, with enough entries for the block.",
)
CUBLAS_WORKSPACE = _declare(
    "cublas-workspace",
    "{operator} allocated exactly the size of cuBLAS's workspace. If it was that workspace, peak "
    "and retained are too high.",
    "Run the step once before measuring, or use measure_steps.",
)

# torch.distributed

COMMUNICATION_OFF = _declare(
    "communication-off",
    "The block ran collectives, but flops=False records no sizes, so communication is None.",
    "Measure with flops=True to get it.",
)
UNCOUNTED_COLLECTIVE = _declare(
    "uncounted-collective",
    "communication leaves out {operator}, because the size of its inputs could not be seen.",
    "Call it through the function of that name in torch.distributed.",
)
GLOO_THREADS = _declare(
    "gloo-threads",
    "This system has no /proc, so frees on gloo's threads cannot be followed. The CPU's memory "
    "figures may be too high, and may vary.",
    "Check this test's memory on Linux.",
)
FREED_BY_GLOO = _declare(
    "freed-by-gloo",
    "A tensor was dropped while its collective was running, and was freed on gloo's thread. "
    "Memory figures may be too high, and may vary.",
    "Keep the tensor until wait() has returned.",
)
FSDP1 = _declare(
    "fsdp1",
    "With FSDP1, all-gathered parameters are counted as weights, so weights, gradients and peak "
    "may be too high.",
    "Use fully_shard for exact figures.",
)

# simulate

PREDICTED = _declare(
    "predicted",
    "These figures are predicted from fake tensors. They leave out the workspace of cuDNN, and "
    "assume one stream and default allocator settings.",
    "Leave some headroom.",
)
PREDICTED_CPU = _declare(
    "predicted-cpu",
    "These figures are predicted from fake tensors, and leave out the workspace of CPU kernels.",
    "Measure outside simulate for exact ones.",
)
UNCHECKED_OPERATOR = _declare(
    "unchecked-operator",
    "{operator} at {line} handles a large tensor, and simulate's figures for such a call have not "
    "been checked. A GPU may need more or less there.",
    "The virtual GPU (--torchmem-gpu) runs torch's own CUDA operators.",
)
FITS = _declare(
    "fits", "It fits {gpu} with {headroom} of headroom: {reserved} reserved of {usable} usable."
)
SETUP_ON_HOST = _declare(
    "setup-on-host",
    "The code before the step took more memory than the GPU has. The prediction assumes that it "
    "ran on the host, and that only the tensors still alive were copied to the GPU.",
    "In the real run, build the model on the host.",
)
HOST_TENSOR = _declare(
    "host-tensor",
    "A tensor from before the simulate block was used, and does not count as GPU memory.",
    'Move it with .cuda() or .to("cuda"), or make it inside the block.',
)
MAYBE_ON_HOST = _declare(
    "maybe-on-host",
    "{line} made {size} that was never moved to the GPU, but simulate counts it as GPU memory. "
    "The figures may be too high.",
    'If it stays on the host, make it before the simulate block. If not, give it device="cuda".',
)
LIBRARY_SAW_NO_GPU = _declare(
    "library-saw-no-gpu",
    "{library} looked for a GPU, and libraries do not see the simulated one. It may have taken its "
    "CPU path, for example without mixed precision.",
    "Use the virtual GPU (--torchmem-gpu), which libraries do see.",
)
OFFLOADING = _declare(
    "offloading",
    "Tensors were moved to the host, but simulate still counts them as GPU memory.",
    "Treat the figures as an upper bound.",
)
SEVERAL_GPUS = _declare(
    "several-gpus",
    "The code used several GPUs, but simulate counts all their tensors on one.",
    "Simulate each GPU's part in a block of its own.",
)
COMPILE_SKIPPED = _declare(
    "compile-skipped",
    "simulate ran compiled code eagerly. With real compilation, fused kernels may use less memory.",
    "Measure on a real GPU for exact figures.",
)
COLLECTIVE_STREAMS = _declare(
    "collective-streams",
    "A real GPU will reserve more than predicted: each stream of a collective has its own cache, "
    "and NCCL keeps buffers outside torch.",
    "Leave headroom for those.",
)
CUDNN_RNN = _declare(
    "cudnn-rnn",
    "The memory that a recurrent layer saves for backward is an estimate, because cuDNN does not "
    "document its size.",
    "Leave some headroom.",
)
ONEDNN_RNN = _declare(
    "onednn-rnn",
    "The memory that oneDNN's LSTM saves for backward is missing from these figures.",
    "Measure outside simulate for exact ones.",
)

# The virtual GPU

VIRTUAL_GPU = _declare(
    "virtual-gpu",
    "These figures come from torch's CUDA allocator on a virtual {gpu}, not from a real GPU.",
)
MADE_UP_VALUE = _declare(
    "made-up-value",
    "{reader} read a value that was made up, because its tensor holds no real data.",
    "Check that no branch, shape or assertion depends on it. On a virtual GPU, smaller tensors or "
    "a higher --torchmem-value-limit may give true values.",
)
CUDNN_WORKSPACE = _declare(
    "cudnn-workspace",
    "cuDNN's {operation} ran, and only a real GPU knows what cuDNN allocates for it. workspace and "
    "reserved may be too low.",
    "Leave headroom for that.",
)
UNMODELLED_CALL = _declare(
    "unmodelled-call",
    "torch called {call}, and the virtual GPU does not know how much memory that takes. workspace "
    "and reserved may be too low.",
    "Leave headroom for that.",
)

# torchmem run and torchmem fit

PAST_OUT_OF_MEMORY = _declare(
    "past-out-of-memory",
    "The program was not told that it ran out. If it catches OutOfMemoryError, as "
    "auto_find_batch_size does, a real run may go on with less.",
    "Run it with the size that it would fall back to.",
)
NEED_ESTIMATED = _declare(
    "need-estimated",
    "The program's allocations could not be replayed exactly, as happens with CUDA graphs and "
    "memory pools. The verdict holds, but the need is what torch reserved, and may be too high.",
    "Run it with --gpu for any other GPU that you consider.",
)
STILL_GROWING = _declare(
    "still-growing",
    "Each step left {size} more alive than the one before, so a longer run may run out.",
    "Look for a leak, or raise --steps to see whether it stops.",
)
IDLE_OPTIMIZER = _declare(
    "idle-optimizer",
    "An optimizer ({optimizer}) made fewer steps than the others, and its memory may be missing.",
    "Raise --steps until it has made two.",
)
CYCLES_FREED = _declare(
    "cycles-freed",
    "Python's cycle collector freed {size} of tensors at once. In a real run it may come later, "
    "and the program may need more.",
    "Break the reference cycles that hold tensors, or call gc.collect().",
)
WEIGHTS_ON_HOST = _declare(
    "weights-on-host",
    "Some weights were not on the GPU when their model ran, and are no part of the need. "
    'device_map="auto" offloads those that do not fit.',
    "If the whole model is to be on the GPU, put it there and run again.",
)
NCCL_BUFFERS = _declare(
    "nccl-buffers",
    "NCCL's own buffers are not included. They lie outside torch's allocator.",
    "Leave headroom for them.",
)
SEVERAL_PROCESSES = _declare(
    "several-processes",
    "{count} processes used the GPU. Each was judged as if it had a device to itself, and this is "
    "the fullest of those that got to their end.",
    "For a job of several ranks, run one rank's script with --world-size.",
)
PARTLY_ATTRIBUTED = _declare(
    "partly-attributed",
    "Recording had to stop: {reason}. The verdict and the need hold, but later memory is not split "
    "by kind and layer, and later FLOPs and communication are missing.",
    "Switch off any profiler in the program.",
)

# profile_graph

GRAPH_ESTIMATE = _declare(
    "graph-estimate",
    "The model ran on fake tensors, so memory figures leave out kernels' temporaries, and a "
    "library may have taken its tracing path.",
    "Use measure for exact ones.",
)
CPU_KERNELS = _declare(
    "cpu-kernels",
    "These figures are for CPU kernels, although the model or its inputs are on {devices}.",
    "Use simulate to predict a GPU.",
)
PADDING_COUNTED = _declare(
    "padding-counted",
    "A real run of nn.TransformerEncoder may skip padded positions, which these figures include.",
    "Use measure on real tensors for exact ones.",
)
SPARSE_TENSORS = _declare(
    "sparse-tensors",
    "Memory figures leave out sparse tensors, because their size depends on their values.",
    "Use measure on real tensors to include them.",
)
LEAKED_FAKES = _declare(
    "leaked-fakes",
    "Fake tensors are still held outside the model, perhaps by a hook or a global cache.",
    "Drop them before you run the model on real tensors.",
)

# profile_lines and capture_activations

NO_NVML = _declare(
    "no-nvml",
    "gpus was given, but NVML found no driver or could not read those GPUs.",
    "Check that nvidia-smi works, or leave gpus out.",
)
WHOLE_GPU = _declare(
    "whole-gpu",
    "The driver does not report this process's GPU memory, as happens in containers and on "
    "Windows. The gpu column shows whole GPUs, so other processes change it too.",
    "Use a GPU that nothing else is using.",
)
NOTHING_TRACED = _declare(
    "nothing-traced",
    "No line was traced.",
    "Check include and exclude, which take the names of Python modules.",
)
LAYERS_NOT_CALLED = _declare(
    "layers-not-called",
    "{count} of the chosen layers, such as {example!r}, were not called. Fused, compiled and "
    "scripted modules do not call their children, and other threads are not traced.",
    "Capture their parent, or run the model eagerly on this thread.",
)
