"""Writes a weak C definition for every function that NVIDIA's libraries declare or export.

The linker prefers a definition in `csrc/`, so the stubs fill only the gaps.
"""

import re
from collections.abc import Iterator

from pytest_torchmem.virtual_gpu.stub_rules import LIBRARIES, CudaLibrary

_ATTRIBUTE = re.compile(r'__attribute__\s*\(\((?:"[^"]*"|[^()"]|\((?:"[^"]*"|[^()"])*\))*\)\)')
_DECLARATION = re.compile(r"\s*([\w\s*]+[\s*])((?:cu|nccl|nvrtc)\w+)\s*\(([^()]*)\)\s*")
_STATUS = re.compile(r"Status|Result|CUresult|cudaError_t", re.IGNORECASE)
_HANDLE = re.compile(r"(?!const )\w+ ?\* ?\w+")
_SIZE = re.compile(r"(size_t|int(?= ?\* ?(lwork|\w*size|nnzTotal))) ?\*.*", re.IGNORECASE)
_SOLVER_INFO = re.compile(r"int ?\* ?(d_|dev_?)?info(Array)?", re.IGNORECASE)
_BATCH_SIZE = re.compile(r"(int|int64_t) batchSize")


def write_stubs(preprocessed_headers: str, exported: list[str]) -> str:
    # Some functions are declared only for C++, or in headers that we do not read.
    definitions = {
        name: _define(library, "Status", name, ["void"])
        for name in exported
        if (library := _library_of(name))
    }
    code = re.sub(r"(?m)^\s*#.*", "", _ATTRIBUTE.sub("", preprocessed_headers))
    for statement in re.split(r"[;}]", code):
        found = _DECLARATION.fullmatch(statement)
        if found and "typedef" not in found[1] and (library := _library_of(found[2])):
            parameters = [" ".join(one.split()) for one in found[3].split(",")]
            definitions[found[2]] = _define(library, found[1], found[2], parameters)
    return '#include "stand_in.h"\n' + "\n".join(definitions.values()) + "\n"


def _library_of(name: str) -> CudaLibrary | None:
    matching = (one for one in LIBRARIES if name.lstrip("_").startswith(one.prefix))
    return max(matching, key=lambda one: len(one.prefix), default=None)


def _refuse(library: CudaLibrary, name: str, status: int) -> str:
    if re.search(r"Get(Error|Status)(String|Name)$", name):
        return f"WEAK const char *{name}(void) {{ return vgpu_refusal(); }}"
    result = f'vgpu_refuse("{name}", {status})'
    # torch checks a launch by asking the runtime for its last error.
    if library.prefix == "cuda":
        result = f"vgpu_fail({result})"
    return f"WEAK long {name}(void) {{ return {result}; }}"


def _define(library: CudaLibrary, result: str, name: str, parameters: list[str]) -> str:
    def matches(pattern: str) -> bool:
        return re.fullmatch(pattern, name.removeprefix(library.prefix)) is not None

    reported_as = "cuDNN batch norm" if name.startswith("cudnnGetBatchNormalization") else name
    report = f'vgpu_report("{reported_as}");'
    if matches(library.creates) and (handle := _write_handle(parameters)):
        body = [handle]
    elif matches(library.sizes) and (sizes := list(_write_sizes(parameters))):
        body = [*sizes, report]
    elif matches(library.reported):
        body = [report]
    elif matches(library.harmless):
        body = list(_write_solver_info(parameters))
    else:
        return _refuse(library, name, library.not_supported if _STATUS.search(result) else 0)
    # Only floating-point arguments travel in other registers than a pointer does.
    signature = ", ".join(
        f"double a{index}" if re.fullmatch(r"(float|double) \w+", one) else f"void *a{index}"
        for index, one in enumerate(parameters)
    )
    return f"WEAK long {name}({signature}) {{ {' '.join(body)} return 0; }}"


def _write_handle(parameters: list[str]) -> str:
    for index, one in enumerate(parameters):
        if _HANDLE.fullmatch(one):
            kind = "int" if one.startswith("cufftHandle") else "size_t"
            return f"*({kind} *)a{index} = vgpu_new_handle();"
    return ""


def _write_sizes(parameters: list[str]) -> Iterator[str]:
    for index, one in enumerate(parameters):
        if size := _SIZE.fullmatch(one):
            yield f"if (a{index}) *({size[1]} *)a{index} = 0;"


def _write_solver_info(parameters: list[str]) -> Iterator[str]:
    """A factorization tells of failure in `info`, which torch reads to raise or to try again."""
    batch = next((i for i, one in enumerate(parameters) if _BATCH_SIZE.fullmatch(one)), None)
    for index, one in enumerate(parameters):
        if _SOLVER_INFO.fullmatch(one):
            yield f"vgpu_clear_info(a{index}, {1 if batch is None else f'(int)(size_t)a{batch}'});"
