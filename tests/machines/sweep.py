"""Measures the same cases as several machines would. An instruction set needs its own process."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

THREADS = (1, 2, 8)
INSTRUCTION_SETS = {
    "native": {},
    "AVX2": {
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    },
    "AVX-512 without bf16": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"},
    "SSE": {
        "ATEN_CPU_CAPABILITY": "default",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    },
}
FIGURES = ("peak", "activations", "retained", "flops")


def sweep(kind, instruction_sets, folder):
    """For each step: its figures, and what they are said to depend on, by machine."""
    found = {}
    for name in instruction_sets:
        path = folder / f"{kind} {name}.json"
        subprocess.run(
            [sys.executable, "-m", __name__, kind, path],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"OMP_WAIT_POLICY": "PASSIVE"} | INSTRUCTION_SETS[name],
            check=True,
        )
        for step, threads, *result in json.loads(path.read_bytes()):
            found.setdefault(step, {})[name, threads] = result
    return found


def unexplained(found):
    """The steps that have other figures on two machines, with nothing to tell those apart."""
    return {
        step: results
        for step, results in found.items()
        if any(a[0] != b[0] and a[1] == b[1] for a in results.values() for b in results.values())
    }


def _results(kind):
    import torch

    from pytest_torchmem import measure
    from pytest_torchmem.measurement import depends_on
    from tests.machines import cases

    for name, steps in getattr(cases, kind)():
        for threads in THREADS:
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            for number, step in enumerate(steps()):
                torch.manual_seed(0)
                failure = None
                with measure() as result:
                    try:
                        step()
                    except Exception as error:  # Such as an enlarged sample that does not fit.
                        failure = error
                if failure is None:
                    figures = [getattr(result, figure) for figure in FIGURES]
                    yield f"{name} #{number}", threads, figures, dict(depends_on(result))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    Path(sys.argv[2]).write_text(json.dumps(list(_results(sys.argv[1]))))
