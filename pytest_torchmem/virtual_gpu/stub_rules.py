"""What each function of NVIDIA's libraries does when `csrc/` does not define it.

A function that matches no pattern is reported by name and fails, so that its caller never goes on
with an output that nobody wrote.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CudaLibrary:
    """One of NVIDIA's libraries. Each pattern must match all of a name after the prefix."""

    files: tuple[str, ...]
    """The shared objects that the stand-in replaces, without their versions."""
    headers: tuple[str, ...]
    prefix: str
    not_supported: int
    """The status with which a function fails."""
    creates: str = ""
    """Functions whose one output is a handle that nothing looks into."""
    sizes: str = ""
    """Functions that tell a size that only the real library knows. They tell 0 and are reported."""
    reported: str = ""
    """Functions that succeed and are reported, because they use memory that we cannot know."""
    harmless: str = ""
    """Functions that allocate nothing, and whose only outputs are the values of tensors."""


def _any(*patterns: str) -> str:
    return "|".join(patterns)


# Type, routine and variant, as in `cublasSgemmStridedBatched` or `cublasIsamax_v2_64`.
_BLAS = r"([SDCZH][a-z][a-z0-9]+|I[sdcz]am(ax|in)|Gemm|Dotc?|Axpy|Scal|Nrm2|Rot)"
_BLAS_VARIANT = r"(Strided|Grouped)?(Batched)?(Ex)?(_v2)?(_64)?"

LIBRARIES = (
    CudaLibrary(
        files=(),
        headers=("cuda.h",),
        prefix="cu",
        not_supported=801,
        creates=r"Module(Load(Data(Ex)?|FatBinary)?|GetFunction)|Library(LoadData|GetKernel)",
        harmless=_any(
            r"Init|Launch(Cooperative)?Kernel(Ex)?|(Module|Library)Unload|TensorMapEncode\w+",
            r"Func(SetAttribute|SetCacheConfig)|KernelSetAttribute|Ctx(Synchronize|SetLimit)(_v2)?",
            r"DevicePrimaryCtxRelease_v2|MemSetAccess|Logs(Unr|R)egisterCallback",
        ),
    ),
    CudaLibrary(
        files=("libcudart",),
        headers=("cuda_runtime_api.h",),
        prefix="cuda",
        not_supported=801,
        creates=r"Library(LoadData|GetKernel)|UserObjectCreate",
        harmless=_any(
            r"Launch(Cooperative)?Kernel(ExC)?|Func(SetAttribute|SetCacheConfig)|LibraryUnload",
            r"KernelSetAttributeForDevice|Device(En|Dis)ablePeerAccess|MemcpyToSymbol(Async)?",
            r"Event(Query|Synchronize)|Graph(Launch|Upload|Destroy|ExecDestroy|RetainUserObject)",
            r"UserObject(Retain|Release)|Mem(PrefetchAsync|Advise)(_v2)?",
        ),
    ),
    CudaLibrary(
        files=("libcublas", "libcublasLt"),
        headers=("cublas_v2.h", "cublasLt.h"),
        prefix="cublas",
        not_supported=15,
        creates=r"Lt\w*Create",
        # torch allocates cuBLAS's workspace itself, at a size of its own choice.
        harmless=_any(
            r"Set(Stream_v2|Workspace_v2|SmCountTarget|AtomicsMode|Emulation\w+)",
            r"Lt(Matmul|MatrixTransform|\w*Destroy|\w+SetAttribute)",
            rf"(?![SG]et){_BLAS}{_BLAS_VARIANT}",
        ),
    ),
    CudaLibrary(
        files=("libcudnn",),
        headers=("cudnn.h",),
        prefix="cudnn",
        not_supported=3000,
        creates=r"Create(\w+Descriptor)?",
        sizes=r"GetCTCLossWorkspaceSize(_v8)?|GetBatchNormalization\w+Size",
        harmless=_any(
            r"Destroy\w*|Set\w+|RestoreDropoutDescriptor|BackendFinalize|CTCLoss(_v8)?",
            r"BatchNormalization\w+|SpatialTf\w+|Pooling(For|Back)ward",
            r"RNN(Forward|Backward(Data|Weights)_v8)",
        ),
    ),
    CudaLibrary(
        files=("libnccl",),
        headers=("nccl.h",),
        prefix="nccl",
        not_supported=5,
        harmless=r"RedOpDestroy|Comm(Finalize|Deregister|WindowDeregister)",
    ),
    CudaLibrary(
        files=("libnvrtc",),
        headers=("nvrtc.h",),
        prefix="nvrtc",
        not_supported=11,
        creates=r"CreateProgram",
        harmless=r"(Compile|Destroy)Program|AddNameExpression",
    ),
    CudaLibrary(
        files=("libcusolver",),
        headers=("cusolverDn.h",),
        prefix="cusolverDn",
        not_supported=9,
        creates=r"Create\w*",
        sizes=r"\w+_bufferSize",
        harmless=r"Destroy\w*|Set\w+|X\w+jSet\w+|[SDCZX][a-z0-9]+(Strided)?(Batched)?",
    ),
    CudaLibrary(
        files=("libcufft",),
        headers=("cufftXt.h",),
        prefix="cufft",
        not_supported=16,
        creates=r"Create",
        sizes=r"(Xt)?MakePlan\w+",
        # torch keeps its plans, so it asks for the size of a workspace only once.
        reported=r"XtExec|Exec\w+",
        harmless=r"Destroy|Set(AutoAllocation|Stream|WorkArea)",
    ),
    CudaLibrary(
        files=("libcusparse",),
        headers=("cusparse.h",),
        prefix="cusparse",
        not_supported=10,
        creates=r"Create(Dn\w+|MatDescr|\w+Info)?|\w+_createDescr",
        sizes=r"\w+_bufferSize(Ext)?|SpGEMM_(workEstimation|compute)|Xcsrgeam2Nnz",
        harmless=_any(
            r"Destroy\w*|\w+_destroyDescr|Set\w+|\w+Set(Attribute|StridedBatch|Pointers)",
            r"Sp(MM|MV|GEMM_copy)|SDDMM|\w+_(preprocess|analysis|solve|zeroPivot)",
            r"[SDCZ](bsrm[mv]|csrgeam2)|X(coo2csr|coosortByRow|csrsort)|CreateIdentityPermutation",
        ),
    ),
    CudaLibrary(files=("libcusparseLt",), headers=(), prefix="cusparseLt", not_supported=10),
    CudaLibrary(files=("libcurand",), headers=(), prefix="curand", not_supported=204),
    CudaLibrary(files=("libcufile",), headers=(), prefix="cuFile", not_supported=5007),
    CudaLibrary(
        files=("libcupti",),
        headers=("cupti.h",),
        prefix="cupti",
        not_supported=27,
        # torch's profiler starts, and finds that no kernel ran.
        creates=r"Subscribe(_v2)?",
        harmless=_any(
            r"Activity(Enable|Disable|Flush|Register|Set|Push|Pop)\w*",
            r"Enable(Callback|Domain|AllDomains)|Unsubscribe|Finalize|SetThreadIdType",
        ),
    ),
)
