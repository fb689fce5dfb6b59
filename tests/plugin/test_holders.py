"""A failure for a leak names what holds the tensors, and the user's lines."""

import pytest

from pytest_torchmem.profilers.holders import search
from tests.plugin.project import opening_of

PROGRAM = """
    import collections, dataclasses, functools, types
    from torch import nn

    Output = collections.namedtuple("Output", "loss logits")
    HISTORY = []

    class Slots:
        __slots__ = ("kept",)

    class Trainer:
        shared = []

        def __init__(self):
            self.model = nn.Sequential(nn.Linear(8, 256), nn.Tanh())
            self.hist, self.by_step, self.recent = [], {{}}, collections.deque()
            self.model[1].seen, self.slots = [], Slots()
            self.slots.kept, self.__own, self.by_name = [], [], collections.defaultdict(list)
            self.remember = make_recorder()

        def step(self, seen=[]):
            logits = self.model(torch.ones(64, 8))
            out = Output(logits.sum(), logits)
            {statement}

    def make_recorder():
        saved = []
        def record(value):
            saved.append(value)
        return record

    @pytest.mark.memory_budget(leak=0)
    def test_step(torchmem):
        trainer = Trainer()
        torchmem.measure_steps(trainer.step)
"""
NEWEST = 1 + 3 - 1  # A warm-up and three steps.


@pytest.mark.parametrize(
    ("statement", "path"),
    [
        ("self.hist.append(out)", f"trainer.hist[{NEWEST}].logits"),
        ("self.hist.append({'y': logits.detach()})", f"trainer.hist[{NEWEST}]['y']"),
        ("self.hist += [logits[0, :1].detach()]", f"trainer.hist[{NEWEST}]"),
        ("self.hist.append(logits.detach().numpy())", f"trainer.hist[{NEWEST}]"),
        ("self.by_step[len(self.by_step)] = logits", f"trainer.by_step[{NEWEST}]"),
        ("self.recent.appendleft(types.SimpleNamespace(y=logits))", "trainer.recent[0].y"),
        ("self.model[1].seen.append(logits)", f"trainer.model[1].seen[{NEWEST}]"),
        ("self.slots.kept.append(logits)", f"trainer.slots.kept[{NEWEST}]"),
        ("self.shared.append(logits)", f"Trainer.shared[{NEWEST}]"),
        ("HISTORY.append(logits)", f"HISTORY[{NEWEST}]"),
        ("self.hist.append({'y': logits, 'z': torch.ones(256)})", f"trainer.hist[{NEWEST}]['y']"),
        ("self.by_name['a/b'].append(logits)", f"trainer.by_name['a/b'][{NEWEST}]"),
        ("self.__own.append(logits)", f"trainer._Trainer__own[{NEWEST}]"),
        ("seen.append(logits)", f"step.__func__.__defaults__[0][{NEWEST}]"),
    ],
)
def test_the_holder_is_a_path_that_the_user_can_type(project, statement, path):
    source = project.write(PROGRAM.format(statement=statement)).read_text(encoding="utf-8")
    line = source[: source.index(statement)].count("\n") + 1
    assert opening_of(project.run()) == [
        f"{path} holds what leaks; stored at test_net.py:{line} {statement}",
        f"it was made by aten::tanh at test_net.py:{line - 2} "
        "logits = self.model(torch.ones(64, 8))",
    ]


def test_a_variable_of_a_closure(project):
    project.write(PROGRAM.format(statement="self.remember(logits)"))
    first, _ = opening_of(project.run())
    assert first.startswith(f"<closure of record>.saved[{NEWEST}] holds what leaks; stored at")
    assert first.endswith(" saved.append(value)")


@pytest.mark.skipif(
    not hasattr(pytest.importorskip("torch")._C._autograd.SavedTensor, "data"),
    reason="this torch cannot show a saved tensor without unpacking it",
)
def test_a_loss_holds_what_its_graph_has_saved(project):
    project.write(PROGRAM.format(statement="self.hist.append(out.loss)"))
    first, second = opening_of(project.run())
    assert first.startswith(f"trainer.hist[{NEWEST}] holds what leaks, through its autograd graph")
    assert second.startswith("it was made by aten::tanh")


HIDDEN = """
    import logging

    def fail():
        big = torch.ones(256)
        raise ValueError

    def generate():
        seen = [torch.ones(256)]
        yield

    def put(into):
        into.append(torch.ones(256))

    @pytest.mark.memory_budget(retained=0)
    def test_step(torchmem):
        with torchmem.measure():
            kept = []
            try:
                {statement}
            except ValueError as error:
                kept.append(error)
"""


@pytest.mark.parametrize(
    ("statement", "path", "stored"),
    [
        ("fail()", "kept[0].__traceback__.tb_next.tb_frame.f_locals['big']", "kept.append(error)"),
        ("next(g := generate())", "g.gi_frame.f_locals['seen'][0]", "seen = [torch.ones(256)]"),
        pytest.param(
            "logging.getLogger().error('%s', torch.ones(256))",
            ".records[0].args[0]",
            "",
            marks=pytest.mark.sweep,  # It is found only after all of the project's own modules.
        ),
        ("put(kept)", "kept[0]", ""),
    ],
)
def test_holders_that_no_line_shows(project, statement, path, stored):
    project.write(HIDDEN.format(statement=statement))
    holds, _, line = opening_of(project.run())[0].partition("; stored at ")
    assert holds.endswith(f"{path} holds 1.0 KiB")
    assert line.partition(" ")[2] == stored


def test_a_holder_of_several_lines_tensors_is_given_them_all(project):
    project.write("""
        @pytest.mark.memory_budget(retained=0)
        def test_step(torchmem):
            x = torch.ones(256, requires_grad=True)
            with torchmem.measure():
                y = x.exp()
                y = y.tanh()
                y = y.sigmoid()
    """)
    if not hasattr(pytest.importorskip("torch")._C._autograd.SavedTensor, "data"):
        pytest.skip("this torch cannot show a saved tensor without unpacking it")
    assert opening_of(project.run())[0].startswith(f"y holds {3 * 256 * 4 / 1024} KiB")


def test_a_small_holder_does_not_hide_the_line_that_grew(project):
    project.write("""
        def test_step(torchmem):
            with torchmem.measure():
                y = allocate().exp()[::100].clone()
    """)
    project.record()
    (first,) = opening_of(project.run("--torchmem", kib=300))
    assert first.startswith("larger tensor: aten::exp")


RETAINS = """
    @pytest.fixture
    def cache():
        return {}

    class Hostile:
        def __getattribute__(self, name):
            raise SystemExit(name)

    @pytest.mark.torchmem
    def test_step(cache):
        cache["hostile"] = [Hostile()]
        cache["always"] = torch.empty(2**20, dtype=torch.uint8)
        cache["new"] = allocate()
"""


def test_only_the_holder_of_what_grew_is_named_and_no_object_is_touched(project):
    project.write(RETAINS)
    project.record()
    first, _ = opening_of(project.run("--torchmem", kib=300))
    assert first.startswith("cache['new'] holds 300.0 KiB; stored at test_net.py:")
    assert first.endswith('cache["new"] = allocate()')


def test_a_passing_test_is_not_searched(project, monkeypatch):
    searches = []
    monkeypatch.setattr(search._HolderSearch, "run", lambda *_: searches.append(1) or [])
    project.write(RETAINS)
    project.record()
    project.record(kib=200)
    project.run("--torchmem", kib=200).assert_outcomes(passed=1)
    project.run("--torchmem", kib=50).assert_outcomes(passed=1)
    assert searches == []
    project.run("--torchmem", kib=300).assert_outcomes(failed=1)
    assert searches == [1]


def test_in_a_simulation(project):
    project.write("""
        @pytest.mark.memory_budget(retained=0)
        def test_step(torchmem):
            outputs = []
            with torchmem.simulate("t4"), torchmem.measure():
                outputs.append(torch.ones(2**28, device="cuda"))
    """)
    assert opening_of(project.run())[0].startswith("outputs[0] holds 1.0 GiB; stored at")


@pytest.mark.cuda
def test_on_a_gpu(project):
    project.write("""
        @pytest.mark.memory_budget(retained=0)
        def test_step(torchmem):
            outputs = []
            with torchmem.measure():
                outputs.append(torch.ones(2**20, device="cuda"))
    """)
    assert opening_of(project.run())[0].startswith("outputs[0] holds 4.0 MiB; stored at")


def test_under_torchmem_all(project):
    project.write("""
        SEEN = []

        def test_unmarked():
            SEEN.append(allocate())
    """)
    project.record("--torchmem-all")
    first, _ = opening_of(project.run("--torchmem-all", kib=300))
    assert first.startswith("SEEN[0] holds 300.0 KiB; stored at")
