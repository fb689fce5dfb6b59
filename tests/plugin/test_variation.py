"""Figures that differ between runs: found when recording, and then no cause of a failure."""

import json

import pytest

from tests.plugin.project import failed_tests, prose_of, summary_of

FIVE = "--torchmem-repeat=5"
# Each run takes the next size, in percent of KIB.
DRAWN = """
    sizes = iter(os.environ["SIZES"].split())

    @pytest.mark.torchmem
    def test_a():
        allocate(int(next(sizes)) * int(os.environ["KIB"]) // 100)
"""
CACHED = """
    import functools

    @functools.cache
    def table():
        return torch.empty(1024 * int(os.environ.get("TABLE", 4000)), dtype=torch.uint8)

    def test_a(): table(), allocate()
    def test_b(): table(), allocate()
    def test_only_reads(): table()
    def test_without(): allocate()
"""


@pytest.fixture
def drawn(project, monkeypatch):
    def run(sizes, *flags, kib=100):
        monkeypatch.setenv("SIZES", sizes)
        return project.run(*flags, kib=kib)

    project.write(DRAWN)
    return run


def test_random_shapes_are_listed_and_fail_no_run_until_they_grow(project, drawn):
    result = drawn("120 100 200 150 110", "--torchmem-update", FIVE, "--torchmem-report=out/r.json")
    limit = 200 + (200 - 100)
    assert summary_of(result)[3:6] == [
        "1 varies between runs. Likely cause: shapes drawn at random",
        "test_a, at test_net.py:6",
        f"peak 100.0 KiB to 200.0 KiB passes up to {limit}.0 KiB",
    ]
    (reported,) = json.loads(project.files("out")["r.json"])["measurements"]
    assert reported["variation"]["seen"] == {"peak": [100 * 1024, 200 * 1024]}
    before = project.files()
    for size in ("60", "290"):
        assert drawn(size, "--torchmem-strict").ret == 0
    drawn("130 90 210 150 110", "--torchmem-update", FIVE)
    assert project.files() == before

    result = drawn("120 100 200 150 110", "--torchmem", kib=300)
    assert f"200.0 KiB -> 360.0 KiB (+80.0%, tolerance up to {limit}.0 KiB)" in prose_of(result)
    assert FIVE in prose_of(result)
    project.follow_advice(result, kib=300)
    assert drawn("290", "--torchmem-strict", kib=300).ret == 0


def test_any_of_the_runs_can_regress(drawn):
    drawn("100", "--torchmem-update")
    drawn("100 200 100", "--torchmem-repeat=3").assert_outcomes(failed=1)


def test_a_plain_update_keeps_the_range_in_proportion_and_more_runs_replace_it(project, drawn):
    def ranges():
        return project.tests()["test_a"]["step"]["cpu"].get("ranges")

    drawn(
        "100 101 102 100 101 100 100 102 101 100 100 102",
        "--torchmem-update",
        "--torchmem-repeat=12",
    )
    assert ranges() == {"peak": [98 * 1024, 104 * 1024]}
    drawn("1010", "--torchmem-update")
    assert ranges() == {"peak": [980 * 1024, 1040 * 1024]}
    drawn("1010 " * 13, "--torchmem-update", "--torchmem-repeat=13")
    assert ranges() is None
    assert "runs" not in project.tests()["test_a"]["step"]["cpu"]


@pytest.mark.parametrize(
    ("sizes", "cause", "limit"),
    [
        ("300 100 100 100 100", "a cache that the first call fills", 300),
        ("100 200 300 400 500", "state that outlives the test, and grows with each run", 900),
    ],
)
def test_other_causes(drawn, sizes, cause, limit):
    text = prose_of(drawn(sizes, "--torchmem-update", FIVE))
    assert f"Likely cause: {cause} test_a" in text
    assert f"passes up to {limit}.0 KiB" in text


@pytest.mark.parametrize("first", ["test_a", "test_only_reads"])
def test_a_cache_may_be_filled_by_whichever_test_runs_first(project, monkeypatch, first):
    def run(test, *flags, **keywords):
        monkeypatch.setenv("FIRST", test)
        return project.run("--torchmem-all", *flags, **keywords)

    project.write(CACHED)
    project.file(
        "conftest.py",
        """
        import os

        def pytest_collection_modifyitems(items):
            items.sort(key=lambda item: item.name != os.environ["FIRST"])
        """,
    )
    text = prose_of(run(first, "--torchmem-update", "--torchmem-repeat=2"))
    assert f"Likely cause: a cache that the first call fills {first}, at test_net.py:13" in text
    before = project.files()
    for test in ("test_a", "test_b", "test_only_reads"):
        result = run(test, "--torchmem-strict", "--torchmem-prune")
        result.assert_outcomes(passed=4)
        assert f"a cache that the baselines allow for {test}" in prose_of(result)
    assert project.files() == before

    assert failed_tests(run("test_b", kib=110)) == {"test_a", "test_b", "test_without"}
    monkeypatch.setenv("TABLE", "4400")
    assert failed_tests(run("test_b")) == {"test_b"}


def test_a_first_call_that_keeps_nothing_is_known_by_its_flops_in_any_file(project):
    library = """
        import functools, torch

        @functools.cache
        def self_check():
            torch.ones(64, 64) @ torch.ones(64, 64)
    """
    project.file("library.py", library)
    for name in ("test_net.py", "test_other.py"):
        project.write("import library\ndef test_a(): library.self_check(), allocate(1)", name)
    project.record("--torchmem-all", "--torchmem-repeat=3")
    assert project.run("--torchmem-all", "--torchmem-strict", "test_other.py").ret == 0


def test_a_test_that_always_keeps_memory_on_that_line_is_allowed_nothing(project):
    source = """
        kept = []
        def keep(): kept.append(torch.ones(256 * 1024))
        def test_a(): kept or keep()
        def test_b(): keep(), allocate()
    """
    project.write(source)
    project.record("--torchmem-all", "--torchmem-repeat=3")
    assert failed_tests(project.run("--torchmem-all", kib=200)) == {"test_b"}
