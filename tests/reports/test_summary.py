import pytest

from pytest_torchmem.checks.blame import LayerShare
from pytest_torchmem.reports.summary import Summary
from tests.checks.samples import result
from tests.support.sizes import MiB


def summarize(results, width, verbose):
    summary = Summary(results, width, verbose=verbose)
    summary.add_measurements()
    return summary.lines


def texts(results, width=80, verbose=False):
    return [" ".join(text.split()) for text, _ in summarize(results, width, verbose=verbose)]


def moved(test, percent, **others):
    return result(test, {"peak": 100 * MiB}, {"peak": (100 + percent) * MiB}, **others)


def test_worst_first_and_coloured_by_status():
    results = [moved("same", 0), moved("better", -50), moved("bad", 5), moved("worse", 20)]
    assert texts(results) == [
        "test figure baseline now change",
        "worse peak 100.0 MiB 120.0 MiB +20.0%",
        "bad peak 100.0 MiB 105.0 MiB +5.0%",
        "better peak 100.0 MiB 50.0 MiB -50.0%",
        "same peak 100.0 MiB 100.0 MiB 0%",
        "2 regressed, 1 improved, 1 unchanged",
    ]
    styles = [style for _, style in summarize(results, 80, verbose=False)]
    assert styles[1:5] == ["red", "red", "green", None]


def test_500_tests_show_their_worst_20_unless_verbose():
    results = [moved(f"test_{n}", n) for n in range(500)]
    lines = texts(results)
    assert [line.split()[0] for line in lines[1:21]] == [f"test_{499 - n}" for n in range(20)]
    assert lines[21:] == [
        f"and {500 - 20} more; -v shows all, with their layers",
        f"{500 - 2} regressed, 2 unchanged",
    ]
    assert len(texts(results, verbose=True)) == 1 + 500 + 1


@pytest.mark.parametrize("verbose", [False, True])
def test_long_names_figures_and_notes_fit_80_columns(verbose):
    before, after = ({"peak": 1, "flops_optimizer": n * 10**12} for n in (0, 999))
    layers = [LayerShare("deep", "encoder." * 20, 0, 999 * 10**12)]
    results = [
        result(f"test_{'long' * 30}[{n}]", before, after, notes=["word " * 50], layers=layers)
        for n in range(3)
    ]
    lines = [text for text, _ in summarize(results, 80, verbose=verbose)]
    assert max(map(len, lines)) <= 80
    assert all(any(f"[{n}]  " in line for line in lines) for n in range(3))


def test_layers_show_only_when_verbose():
    results = [moved("test_a", 50, layers=[LayerShare("fc", "fc (Linear)", 10 * MiB, 60 * MiB)])]
    row = "- fc (Linear) 10.0 MiB 60.0 MiB +500.0%"
    assert row in texts(results, verbose=True)
    assert row not in texts(results)


def test_namesakes_get_their_files():
    lines = texts([moved("test_a", 0, file=file) for file in ("x/test_1.json", "test_2.json")])
    assert [line.split()[0] for line in lines[1:3]] == ["test_2::test_a", "x/test_1::test_a"]


def test_a_note_is_told_once_whatever_the_order():
    results = [moved(f"test_{n}", 0, notes=["Threads ran."]) for n in range(4)]
    assert "note on test_0 and 3 others: Threads ran." in texts(results)
    assert texts(results) == texts(results[::-1])


def test_a_name_cannot_drive_the_terminal():
    assert texts([moved("test[\x1b[2J\n]", 0)])[1].startswith(r"test[\x1b[2J\n] peak")
