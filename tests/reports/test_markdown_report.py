import re

from markdown_it import MarkdownIt

from pytest_torchmem.reports.markdown_report import render
from tests.reports.samples import Page, report, result


def rendered(text):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))


def test_regressions_lead_and_all_else_is_folded():
    text = render(
        report(
            result("test_same", 100, 100),
            result("test_less", 100, 50),
            result("test_more", 100, 110),
            result("test_much_more", 100, 300),
            result("test_over", 100, 100, budget=80),
        )
    ).replace("\N{NO-BREAK SPACE}", " ")
    shown, _, folded = text.partition("<details>")
    assert shown.startswith("## torchmem: 1 over budget, 2 regressed, 1 improved, 1 unchanged\n")
    assert re.findall(r"::test_(\w+)", shown) == ["over", "much_more", "more", "less"]
    assert "::test_over` | peak | max 80.0 KiB | 100.0 KiB | over |" in shown
    assert "::test_more` | peak | 100.0 KiB | 110.0 KiB | +10.0% |" in shown
    assert "memory_budget` marker, then repeat this run with `--torchmem-update`" in shown
    assert "fc (Linear) 100.0 KiB 300.0 KiB +200.0 KiB" in " ".join(folded.split())
    assert "test_same" in folded
    assert "Left out" not in text


def test_a_large_run_is_cut_to_a_comment_and_says_what_is_missing():
    name = "\N{GRINNING FACE}" * 20
    worse = [result(f"test_{name}[{n}]", 100, 110 + n) for n in range(600)]
    same = [result(f"test_same[{n}]", 100, 100, notes=["Doubtful."]) for n in range(50)]
    text = render(report(*worse, *same, errors=["cannot write a baseline."]))
    assert 60_000 < len(text.encode()) <= 65_536
    listed = re.findall(r"^\| \*\*regressed\*\* .*\[(\d+)\]", text, re.M)
    assert list(map(int, listed)) == list(range(599, 599 - len(listed), -1))
    assert f"the last {600 - len(listed)} of 600 changed measurements" in text
    assert f"{600 - text.count('Layers and lines')} of 600 breakdowns" in text
    assert f"{50 - text.count('| unchanged |')} of 50 other measurements" in text
    assert text.count("<details>") == text.count("</details>") > 0
    assert "and 47 more: `Doubtful. [sample]`" in text
    assert "ERROR: cannot write a baseline." in text


def test_one_endless_name_does_not_crowd_out_its_regression():
    text = render(report(result("test_" + "x" * 70_000, 100, 200, layers=["y" * 70_000])))
    assert len(text) < 2000
    assert "+100.0%" in text


def test_a_short_report_with_no_change_is_not_folded():
    page = rendered(render(report(result("test_a", 100, 100))))
    assert "details" not in dict(page.elements)
    assert page.texts_in("code") == ["test_net.py::test_a"]


def test_an_empty_report_says_so():
    assert render(report()) == "## torchmem: no measurement was checked\n"
