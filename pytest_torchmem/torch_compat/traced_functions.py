"""The functions and modules of torch that we recognize on the Python stack.

They are given by name, since importing some of these modules takes seconds.
"""

from enum import Enum, auto


class TracedFunction(Enum):
    """What a call of one of `TRACED_FUNCTIONS` means to a recorder."""

    MODULE_CALL = auto()
    MODULE_ATTRIBUTE = auto()
    MODULE_MADE = auto()
    WITHOUT_DYNAMO = auto()
    BACKWARD = auto()
    RECOMPUTATION = auto()
    CHECKPOINT_PACK_HOOK = auto()
    ELEMENTWISE_OPTIMIZER = auto()
    COMPILER = auto()
    INDUCTOR_CODE = auto()
    FUNC_TRANSFORM = auto()
    OPERATOR_CALL = auto()
    PROFILER_START = auto()
    SWAP_TENSORS = auto()
    RESIZE_STORAGE = auto()
    FSDP1_FORWARD = auto()
    COLLECTIVE = auto()
    ALL_GATHER_END = auto()
    LIST_COLLECTIVE = auto()
    COALESCED_COLLECTIVE = auto()
    DTENSOR_SHAPE_INFERENCE = auto()
    THREAD_START = auto()
    EVENT_LOOP_CALL = auto()
    QUEUE_PUT = auto()
    IMPORT = auto()


_Is = TracedFunction
_FSDP2 = "torch.distributed.fsdp._fully_shard"
_SHARDING = "torch.distributed.tensor._sharding_prop"
TRACED_FUNCTIONS = {
    ("torch.nn.modules.module", "_wrapped_call_impl"): _Is.MODULE_CALL,
    ("torch.nn.modules.module", "__getattr__"): _Is.MODULE_ATTRIBUTE,
    ("torch.nn.modules.module", "__init__"): _Is.MODULE_MADE,
    ("torch.nn.modules.module", "__setstate__"): _Is.MODULE_MADE,
    ("torch._dynamo.eval_frame", "_fn"): _Is.WITHOUT_DYNAMO,
    ("torch.autograd", "backward"): _Is.BACKWARD,
    ("torch.autograd", "grad"): _Is.BACKWARD,
    ("torch.utils.checkpoint", "recompute_fn"): _Is.RECOMPUTATION,
    ("torch.utils.checkpoint", "pack_hook"): _Is.CHECKPOINT_PACK_HOOK,
    **{
        (f"torch.optim.{name}", name): _Is.ELEMENTWISE_OPTIMIZER
        for name in ("adadelta", "adagrad", "adam", "adamax", "nadam", "radam", "rmsprop", "sgd")
    },
    ("torch._dynamo.convert_frame", "_compile"): _Is.COMPILER,
    ("torch._dynamo.backends.common", "_wrapped_bw_compiler"): _Is.COMPILER,
    ("torch._inductor.compile_fx", "compile_fx"): _Is.COMPILER,
    ("torch._inductor.compile_fx", "compile_fx_inner"): _Is.COMPILER,
    ("torch._inductor.output_code", "__call__"): _Is.INDUCTOR_CODE,
    ("torch._functorch.vmap", "vmap_increment_nesting"): _Is.FUNC_TRANSFORM,
    ("torch._functorch.eager_transforms", "grad_increment_nesting"): _Is.FUNC_TRANSFORM,
    ("torch._functorch.eager_transforms", "jvp_increment_nesting"): _Is.FUNC_TRANSFORM,
    ("torch._functorch.eager_transforms", "_wrap_all_tensors_to_functional"): _Is.FUNC_TRANSFORM,
    ("torch._ops", "__call__"): _Is.OPERATOR_CALL,
    ("torch.autograd.profiler", "_prepare_trace"): _Is.PROFILER_START,
    ("torch.autograd.profiler_legacy", "_start_trace"): _Is.PROFILER_START,
    ("torch.utils", "swap_tensors"): _Is.SWAP_TENSORS,
    (f"{_FSDP2}._fsdp_param", "alloc_storage"): _Is.RESIZE_STORAGE,
    (f"{_FSDP2}._fsdp_param", "free_storage"): _Is.RESIZE_STORAGE,
    (f"{_FSDP2}._fsdp_collectives", "foreach_all_gather_copy_out"): _Is.ALL_GATHER_END,
    ("torch.distributed.fsdp._runtime_utils", "_root_pre_forward"): _Is.FSDP1_FORWARD,
    ("torch.distributed.c10d_logger", "wrapper"): _Is.COLLECTIVE,
    ("torch.distributed.distributed_c10d", "reduce_scatter"): _Is.LIST_COLLECTIVE,
    ("torch.distributed.distributed_c10d", "scatter"): _Is.LIST_COLLECTIVE,
    ("torch.nn.parallel.distributed", "_distributed_broadcast_coalesced"): _Is.COALESCED_COLLECTIVE,
    ("torch.distributed.utils", "_sync_params_and_buffers"): _Is.COALESCED_COLLECTIVE,
    ("torch.distributed.utils", "_verify_param_shape_across_processes"): _Is.COALESCED_COLLECTIVE,
    (_SHARDING, "_propagate_tensor_meta_non_cached"): _Is.DTENSOR_SHAPE_INFERENCE,
}

ENGINE_CALL = "_engine_run_backward"
"""The last Python function before autograd's C++ engine."""
COMPILED_GRAPH = "__compiled_fn_"
"""How the name starts by which a function that Dynamo has rewritten calls its graph."""
RECORD_RANGE = "_RecordFunctionFast"
"""Code that uses this name may have opened a profiler range."""
PLAIN_CALLERS = (
    "torch.nn.modules.",
    "torch.utils._contextlib",
    "torch.amp.",
    "torch.optim.",
    "torch.multiprocessing.",
    "torch.distributed.elastic.",
    "torch.testing.",
)
"""Modules that call user code without having opened a profiler range."""
DISPATCH_WRAPPERS = ("torch._compile", "torch._dynamo.", "torch._ops", "torch.utils._device")
"""Modules that stand between the caller of an operator and a dispatch mode."""
HOST_ONLY = ("torch.utils.data.", "torch.distributed.device_mesh", "torch.distributed._mesh_layout")
"""Modules that draw samples or arrange ranks, with tensors that are never on a GPU."""
SAFE_ANSWERS = {
    ("transformers.generation.utils", "_get_logits_processor"): False,
    ("transformers.modeling_utils", "warn_if_padding_and_no_attention_mask"): False,
    ("torch.optim._adafactor", "_single_tensor_adafactor"): False,
    ("torch.optim._adafactor", "_multi_tensor_adafactor"): False,
    ("torch.nn.modules.transformer", "_detect_is_causal_mask"): False,
    ("torch.nn.functional", "gaussian_nll_loss"): False,
    ("torch.distributions.distribution", "__init__"): True,
    ("torch.distributions.distribution", "_validate_sample"): True,
}
"""What to answer when these read a fake tensor's value. It cannot change their memory: it decides
a warning, a step's length, a shortcut, or whether to refuse bad data."""
