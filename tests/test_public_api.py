"""What has been released keeps working. Add to these tables; never change or remove a row.

tests/baselines/test_file_format.py does the same for baseline files.
"""

import inspect
import json
import pickle
from dataclasses import fields, is_dataclass

import pytest
import torch
from torch import nn

import pytest_torchmem
from pytest_torchmem import TorchmemFixture
from pytest_torchmem.notes import NOTES
from tests.plugin.project import Project

FUNCTIONS = {
    "capture_activations": (
        "(model, *, include=None, exclude=None, max_layers=None, stop_after_first_step=False)"
    ),
    "measure": "(*tracked, name=None, flops=True)",
    "measure_scaling": "(step, *tracked, sizes, name=None)",
    "measure_steps": "(step, *tracked, name=None, warmup=1, steps=3, flops=True)",
    "profile_graph": "(model, *args, kwargs=None, name=None)",
    "profile_layers": "(model, *, paths=None, enabled=True)",
    "profile_lines": "(*, include=None, exclude=None, gpus=None, events='line')",
    "register_flops": "(target)",
    "simulate": "(gpu='cuda', world_size=1)",
    "use_virtual_gpu": "(gpu, *, world_size=1, value_limit=None)",
}
METHODS = {
    "ActivationCapture.largest": "(self, count=10)",
    "ActivationCapture.save": "(self, path, *, max_size='1 GiB')",
    "Gpu.__init__": (
        "(self, name, memory, capability=(8, 0), *, overhead=904921088, multiprocessors=108, "
        "torch_name=None)"
    ),
    "LayerProfile.table": "(self, operators=1)",
    "LineProfile.table": "(self, *, sequential=False)",
    "Scaling.degree": "(self, figure)",
    "Scaling.is_exact": "(self, figure)",
    "Scaling.predict": "(self, figure, n)",
    "TorchmemFixture.__init__": "(self, item=None)",
}
FLOPS = "flops flops_forward flops_backward flops_optimizer"
# In the order of the constructor's arguments.
FIELDS = {
    "ActivationCapture": "tensors settings notes",
    "Advice": "code saves text",
    "Gpu": "name memory capability",
    "GraphNode": (
        "name kind module filename lineno accumulated incremental output temporary parameters "
        "backward flops_forward flops_backward flops_elementwise communication"
    ),
    "GraphProfile": "nodes graph_module measurement",
    "Layer": (
        "class_name settings calls weights buffers gradients optimizer activations peak retained "
        f"leak {FLOPS}"
    ),
    "LayerProfile": "layers outside total uncounted notes",
    "LineProfile": "sequential cumulative total net notes",
    "Measurement": (
        "name device weights buffers gradients optimizer activations total peak workspace retained "
        f"leak {FLOPS} communication reserved rss gpu_process headroom layers sources devices "
        "uncounted notes"
    ),
    "Scaling": "measurements notes",
    "Source": "amount count operator layer filename lineno",
}
PROPERTIES = {
    "Gpu": "usable",
    "GraphProfile": "flops_forward flops_backward flops_elementwise",
    "Source": "text",
}
ERRORS = {
    "MeasurementError": (RuntimeError,),
    "DoesNotFit": (pytest_torchmem.MeasurementError, torch.OutOfMemoryError),
}
COSTS = "cpu_time device_time cpu_memory device_memory flops"
NOTE_CODES = """
    backward-only cold-compile collective-streams communication-off compile-skipped cpu-kernels
    cublas-workspace cuda-history-off cuda-unverified cudnn-rnn exception fits freed-by-gloo fsdp1
    garbage-collected gloo-threads graph-estimate host-tensor inductor kept-alive large-workspace
    layers-not-called leaked-fakes made-up-value meta-tensors no-nvml nothing-traced offloading
    older-release
    onednn-rnn other-environment other-threads packed-weights padding-counted predicted
    predicted-cpu resized-storage setup-on-host several-gpus sparse-tensors tracer-replaced
    uncounted-collective uncounted-flops uneven-growth uneven-peaks unreadable-storage whole-gpu
    maybe-on-host library-saw-no-gpu unchecked-operator
    cudnn-workspace unmodelled-call virtual-gpu past-out-of-memory need-estimated still-growing
    idle-optimizer cycles-freed nccl-buffers several-processes partly-attributed weights-on-host
    growing-graph untracked-tensors lazy-import machine-dependent estimated-growth
"""


def signature(function):
    """Without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def missing(names, value):
    return [name for name in names.split() if not hasattr(value, name)]


def test_every_exported_name_is_pinned_here():
    assert set(pytest_torchmem.__all__) == {*FUNCTIONS, *FIELDS, *ERRORS, "TorchmemFixture"}
    assert set(pytest_torchmem.__all__) <= set(dir(pytest_torchmem))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_the_fixtures_method_take_the_same_arguments(name):
    assert signature(getattr(pytest_torchmem, name)) == FUNCTIONS[name]
    if name != "use_virtual_gpu":  # A test is too late for it.
        assert signature(getattr(TorchmemFixture(), name)) == FUNCTIONS[name]


@pytest.mark.parametrize("name", METHODS)
def test_the_arguments_of_a_method(name):
    owner, method = name.split(".")
    assert signature(getattr(getattr(pytest_torchmem, owner), method)) == METHODS[name]


@pytest.mark.parametrize("name", FIELDS)
def test_the_attributes_of_a_class(name):
    kind = getattr(pytest_torchmem, name)
    assert is_dataclass(kind)
    assert [field.name for field in fields(kind) if not field.kw_only] == FIELDS[name].split()
    assert missing(PROPERTIES.get(name, ""), kind) == []
    # Old calls of the constructor do not pass a field that was added since.
    for parameter in inspect.signature(kind).parameters.values():
        assert parameter.name in FIELDS[name].split() or parameter.default is not parameter.empty


@pytest.mark.parametrize("name", ERRORS)
def test_the_bases_of_an_error(name):
    assert all(issubclass(getattr(pytest_torchmem, name), base) for base in ERRORS[name])


def test_results_hold_the_exported_types():
    model, batch = nn.Linear(4, 4), torch.ones(2, 4)
    graph = pytest_torchmem.profile_graph(model, batch)
    assert type(graph.nodes[0]) is pytest_torchmem.GraphNode
    assert type(graph.measurement.layers[""]) is pytest_torchmem.Layer
    assert type(graph.measurement.sources["peak"][0]) is pytest_torchmem.Source
    with pytest.raises(pytest_torchmem.DoesNotFit), pytest_torchmem.simulate("t4"):  # noqa: SIM117
        with pytest_torchmem.measure():
            torch.empty(2**40, device="cuda")


def test_the_rows_of_the_profiles():
    model, batch = nn.Linear(4, 4), torch.ones(2, 4)
    with pytest_torchmem.profile_layers(model) as layers:
        model(batch)
    with pytest_torchmem.profile_lines() as lines:
        model(batch)
    row, costs = layers.layers[""], f"{COSTS} self_{COSTS.replace(' ', ' self_')}"
    assert missing(f"{costs} calls class_name operators flops_forward flops_backward", row) == []
    assert missing(costs, row.forward) == missing(costs, row.backward) == []
    assert missing("rss gpu tensors size", lines.total) == []
    assert missing("rss gpu tensors size filename lineno text", lines.sequential[0]) == []


def test_a_note_is_a_string_with_a_code_that_survives_copying():
    assert sorted(NOTES) == sorted(NOTE_CODES.split())
    with pytest_torchmem.measure() as step:
        torch.fft.fft(torch.ones(8))
    (note,) = pickle.loads(pickle.dumps(step)).notes
    assert (isinstance(note, str), note.code) == (True, "uncounted-flops")
    assert json.loads(json.dumps(step.notes)) == [note]


def test_markers_flags_ini_options_and_the_json_report(pytester, monkeypatch):
    project = Project(pytester, monkeypatch)
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p pytest_torchmem.plugin --strict-markers")
    project.file(
        "pytest.ini",
        """
        [pytest]
        addopts = --strict-config
        torchmem_tolerance = 2%
        torchmem_baseline_dir = unused
        torchmem_notes = ignore:fits
        torchmem_gpu = t4
        torchmem_world_size = 8
        """,
    )
    project.write("""
        @pytest.mark.memory_budget("1 GiB", flops="1 GFLOP")
        @pytest.mark.torchmem(tolerance="5%", baseline=True)
        def test_a(torchmem):
            with torchmem.measure():
                allocate()
    """)
    flags = ["--torchmem", "--torchmem-all", "--torchmem-strict", "--torchmem-prune"]
    flags += ["--torchmem-baseline-dir=kept", "--torchmem-tolerance=1%"]
    flags += ["--torchmem-notes=error:all", "--torchmem-report=r.json"]
    flags += ["--torchmem-gpu=none", "--torchmem-world-size=none"]
    flags += ["--torchmem-prune-uncollected", "--torchmem-repeat=2"]
    project.record(*flags)
    project.run(*flags, kib=200).assert_outcomes(failed=1)

    def has(keys, value):
        return set(keys.split()) <= set(value)

    report = json.loads((project.path / "r.json").read_bytes())
    (found,) = report["measurements"]
    assert report["torchmem_report"] == 1
    assert has("environment passed failed_tests errors counts unmeasured stale", report)
    assert has("platform torch", report["environment"])
    assert has("over_budget regressed lost missing improved new unchanged", report["counts"])
    assert has("uncompared", report["counts"])
    assert has("test name device predicted passed status figures headroom baseline", found)
    assert has(
        "budgets findings largest changes edits more_edits notes note_codes variation", found
    )
    assert has("status figure expected now tolerance", found["findings"][0])
    for breakdown in (found["largest"]["peak"], found["changes"]["peak"]):
        assert has("layers more_layers lines more_lines", breakdown)
        assert has("layer now", breakdown["layers"][0])
        assert has("amount count operator filename lineno text", breakdown["lines"][0])
    assert has("baseline", found["changes"]["peak"]["layers"][0])
