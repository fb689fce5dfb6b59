import re
from dataclasses import replace

import pytest

from pytest_torchmem.measurement import Advice, TimelinePoint
from pytest_torchmem.reports.chart import Chart
from pytest_torchmem.reports.html_report import render
from tests.reports.samples import Page, report, result


def heights(path, chart):
    return [chart.bottom - float(y) for y in re.findall(r"V([\d.]+)H", path)]


def test_bands_are_stacked_to_scale_under_their_phases():
    timeline = [
        TimelinePoint(0, "forward", (100, 0, 0, 0, 0, 0, 0)),
        TimelinePoint(200, "forward", (100, 0, 0, 0, 0, 200, 0)),
        TimelinePoint(200 + 100, "backward", (100, 0, 100, 0, 0, 200, 0)),
        TimelinePoint(200 + 100 + 200, "optimizer", (100, 0, 100, 0, 0, 0, 0)),
    ]
    chart = Chart(timeline, budget=800, baseline=200)
    per_byte = (chart.bottom - chart.peak_y) / 400
    tops = {"activations": [100, 300, 400, 200], "gradients": [100, 200], "weights": [100]}
    assert [area.band for area in chart.areas] == list(tops)
    for area in chart.areas:
        expected = [per_byte * amount for amount in tops[area.band]]
        assert heights(area.path, chart) == pytest.approx(expected, abs=0.2)
    levels = {level.name: (chart.bottom - level.y) / per_byte for level in chart.levels}
    assert levels == pytest.approx({"budget": 800, "peak": 400, "baseline": 200}, abs=1)
    margin = 500 * 0.02
    scale = (chart.right - chart.left) / (500 + 2 * margin)
    spans = {span.phase: span.width / scale for span in chart.spans}
    widths = {"forward": margin + 200, "backward": 100, "optimizer": 200 + margin}
    assert spans == pytest.approx(widths, abs=0.1)
    assert chart.peak_x == pytest.approx(chart.left + scale * (margin + 250), abs=0.02)


def test_a_distant_budget_is_named_without_flattening_the_step():
    timeline = [TimelinePoint(0, "forward", (100, 0, 0, 0, 0, 0, 0))]
    chart = Chart(timeline, budget=100_000, baseline=100)
    assert chart.peak_y == Chart(timeline, None, None).peak_y
    budget, peak, baseline = chart.levels
    assert (budget.name, budget.y, peak.y) == ("budget", None, baseline.y)
    assert 0 <= budget.label_y < peak.label_y - 14 < baseline.label_y - 2 * 14


def test_a_measurement_shows_its_marks_layers_and_changes():
    page = Page(render(report(result("test_a", 100, 150, budget=400, layers=["one", "two"]))))
    marks = {"budget 400.0 KiB", "peak 300.0 KiB", "baseline 200.0 KiB"}
    assert marks <= set(page.texts_in("text"))
    assert page.texts_in("h3") == ["Change in peak against the baseline", "Alive at the peak"]
    assert page.texts_in("h4") == ["By layer", "By source line"] * 2
    cells = " | ".join(page.texts_in("td", "code", "small"))
    assert "peak | 400.0 KiB | 300.0 KiB | 100.0 KiB left" in cells
    assert "peak | 200.0 KiB | 300.0 KiB | +50.0%" in cells
    assert "+50.0 KiB | two (Linear) | 100.0 KiB → 150.0 KiB" in cells
    assert "150.0 KiB | one (Linear) | 150.0 KiB | two (Linear)" in cells
    assert "150.0 KiB | op0 | 150.0 KiB | op1" in cells


def test_repeated_layers_are_summed_and_the_rest_is_counted():
    layers = [str(n) for n in range(8)] + [f"head{n}" for n in range(120)]
    page = Page(render(report(result("test_a", 10, 10, layers=layers))))
    assert "80.0 KiB | 0-7 (Linear)" in " | ".join(page.texts_in("td", "code"))
    # Of 121 layers and 128 lines, the report has 100 each, and shows 10 and 6 at first.
    assert page.texts_in("summary") == ["90 more, 900.0 KiB in all", "94 more, 940.0 KiB in all"]
    left_out = [text for text in page.texts_in("p") if "left out" in text]
    assert left_out == [f"and {n} smaller, which are left out" for n in (21, 28)]


def test_a_step_that_held_nothing_has_no_chart():
    page = Page(render(report(result("test_a", 100, 0))))
    assert "svg" not in dict(page.elements)
    assert "-100.0%" in page.texts_in("td")


def test_the_page_loads_nothing():
    source = render(report(result("test_a", 100, 150)))
    links = [v for _, at in Page(source).elements for k, v in at.items() if k in ("src", "href")]
    assert links == ["#regressed", "#timeline-0"]
    assert not re.search(r"url\(|@import|<script|<link", source)


@pytest.mark.parametrize(
    ("afters", "opened"),
    [
        ([100], [True]),
        ([100, 100], [False, False]),
        ([100, 200], [True, False]),
        ([100, 200, 300], [False, False, False]),
    ],
)
def test_only_a_lone_failure_or_a_lone_measurement_is_open(afters, opened):
    page = Page(render(report(*(result(f"test_{n}", 100, kib) for n, kib in enumerate(afters)))))
    rows = [at for _, at in page.elements if at.get("class") == "measurement"]
    assert ["open" in row for row in rows] == opened


def test_beside_a_revision_what_failed_is_told_from_what_was_accepted():
    made = report(result("test_a", 100, 300), result("test_b", 100, 200))
    assert not re.search("accepted|did not pass", render(made))
    made.compared_with = "Compared with <main>."
    made.records = [
        record._replace(passed=record.test.endswith("a"), own_findings=record.findings)
        for record in made.records
    ]
    page = Page(render(made))
    assert page.texts_in("p")[0] == "Compared with <main>."
    told = [text for _, text in page.texts if re.search("py::|accepted|not pass$", text)]
    assert told == [
        "test_net.py::test_b",
        "the test did not pass",
        "test_net.py::test_a",
        "accepted",
    ]


def test_advice_quotes_code_and_stays_text():
    made = report(result("test_a", 100, 100))
    advice = (Advice("release", 2048, "Add `del <b>x` after <i>y` at a.py:3"),)
    made.records = [
        one._replace(details=one.details._replace(advice=advice)) for one in made.records
    ]
    source = render(made)
    assert "2.0 KiB</td><td>Add <code>del &lt;b&gt;x</code> after &lt;i&gt;y` at a.py:3" in source


def test_long_code_can_break_between_its_words_and_is_otherwise_unchanged():
    pieces = [
        "self.head(x)",
        "functional.<wbr>scaled_dot_product_attention(<wbr>query,1.5e-3)[0]",
        "aten::<wbr>_scaled_<wbr>dot_<wbr>product_<wbr>flash_<wbr>attention_<wbr>backward",
    ]
    for broken in pieces:
        assert f"::a {broken}<" in render(
            report(result("a", 1, 1, name=broken.replace("<wbr>", "")))
        )


def test_thousands_of_tests_are_all_listed_in_a_page_of_a_few_megabytes():
    layers = [f"layer{n}" for n in range(100)]
    same = result("test_same", 100, 100, layers=layers)
    others = [replace(same, test=f"test_same[{n}]") for n in range(1999)]
    source = render(report(*others, result("test_worse", 100, 200, layers=layers)))
    first, *_, last = measurements = source.split('<details class="measurement"')[1:]
    assert len(measurements) == 2000
    assert all(text in first for text in ("test_worse", "<svg", "layer99"))
    assert all(text in last for text in ("test_same[1998]", "9.8 MiB", "left out from here on"))
    assert len(source) < 4_000_000 + 2000 * 1200
