"""Through any history of edits and runs, no live entry is lost and no dead one need stay."""

import json
import shutil

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

FILES, TESTS, NAMES = ("test_x", "test_y"), ("test_a", "test_b", "test_c"), ("one", "two")
# A test that goes wrong does so before its measurements, as if it had none.
MISHAPS = {
    "pass": "pass",
    "fail": "assert False",
    "skip": "pytest.skip()",
    "xfail": "pytest.xfail()",
    "interrupt": "raise KeyboardInterrupt",
}
OPENINGS = ["", "", "", "import not_installed", "pytest.importorskip('not_installed')"]
SELECTIONS = ["", "-x", "--lf", "-k test_a", "--ignore=test_y.py", "test_x.py::test_b"]

bodies = st.tuples(st.sampled_from(["pass", "pass", *MISHAPS]), st.sets(st.sampled_from(NAMES)))


class History(RuleBasedStateMachine):
    def __init__(self, project):
        super().__init__()
        self.project, self.suite = project, {}
        for folder in ("baselines", ".pytest_cache"):
            shutil.rmtree(project.path / folder, ignore_errors=True)

    @initialize()
    def record_everything(self):
        for file in FILES:
            self.write(file, dict.fromkeys(TESTS, ("pass", NAMES)), "")
        self.project.record()
        assert len(self.entries()) == len(FILES) * len(TESTS) * len(NAMES)

    @rule(
        file=st.sampled_from(FILES),
        tests=st.none() | st.dictionaries(st.sampled_from(TESTS), bodies, min_size=1),
        opening=st.sampled_from(OPENINGS),
        flags=st.sampled_from(["prune", "update prune-uncollected", "update"]),
        selection=st.sampled_from(SELECTIONS),
        kib=st.sampled_from([100, 200]),
    )
    def edit_and_run(self, file, tests, opening, flags, selection, kib):
        self.write(file, tests, opening)
        before = self.entries()
        words = [f"--torchmem-{flag}" for flag in flags.split()] + selection.split()
        self.project.run(*words, "--tb=no", kib=kib, no_reraise_ctrlc=True)
        after = self.entries()
        must_stay = before.keys() & self.live() if "prune" in flags else before.keys()
        assert must_stay <= after.keys()
        written = {key for key in after if after[key] != before.get(key)}
        assert written <= (self.live() if "update" in flags else set())
        assert all(self.suite[file][test][0] == "pass" for file, test, _ in written)

    def teardown(self):
        for file, tests in list(self.suite.items()):
            self.write(file, {test: ("pass", names) for test, (_, names) in tests.items()}, "")
        self.project.run("--torchmem-update", "--torchmem-prune-uncollected")
        assert self.entries().keys() == self.live()

    def write(self, file, tests, opening):
        if tests is None:
            self.suite.pop(file, None)
            (self.project.path / f"{file}.py").unlink(missing_ok=True)
            return
        self.suite[file], lines = tests, [opening]
        for test, (mishap, names) in tests.items():
            lines += [f"def {test}(torchmem):", f"    {MISHAPS[mishap]}"]
            lines += [f"    with torchmem.measure(name={n!r}): allocate()" for n in sorted(names)]
        self.project.write("\n".join(lines), f"{file}.py")

    def live(self):
        return {
            (file, test, name)
            for file, tests in self.suite.items()
            for test, (_, names) in tests.items()
            for name in names
        }

    def entries(self):
        return {
            (file.removesuffix(".json"), test, name): entry
            for file, data in self.project.files().items()
            for test, measurements in json.loads(data)["tests"].items()
            for name, entry in measurements.items()
        }


def test_no_live_entry_is_ever_lost(project):
    quick = settings(
        max_examples=10, stateful_step_count=7, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(lambda: History(project), settings=quick)
