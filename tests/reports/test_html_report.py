import re
from dataclasses import replace

import pytest

from pytest_torchmem.measurement import TimelinePoint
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
    assert spans == pytest.approx(widths, abs=0.2)
    assert chart.peak_x == pytest.approx(chart.left + scale * (margin + 250), abs=0.2)


def test_a_distant_budget_is_named_without_flattening_the_step():
    timeline = [TimelinePoint(0, "forward", (100, 0, 0, 0, 0, 0, 0))]
    chart = Chart(timeline, budget=100_000, baseline=100)
    assert chart.peak_y == Chart(timeline, None, None).peak_y
    budget, peak, baseline = chart.levels
    assert (budget.name, budget.y, peak.y) == ("budget", None, baseline.y)
    assert 0 < budget.label_y < peak.label_y - 14 < baseline.label_y - 2 * 14


def test_a_measurement_shows_its_marks_layers_and_changes():
    page = Page(render(report(result("test_a", 100, 150, budget=400, layers=["one", "two"]))))
    marks = {"budget 400.0 KiB", "peak 300.0 KiB", "baseline 200.0 KiB", "backward"}
    assert marks <= set(page.texts_in("text"))
    # Too narrow for its name, so it is in the legend.
    assert "forward" in page.texts_in("i")
    assert page.texts_in("h3") == ["Change in peak against the baseline", "Alive at the peak"]
    cells = " | ".join(page.texts_in("td"))
    assert "peak | 400.0 KiB | 200.0 KiB | 300.0 KiB | +50.0%" in cells
    assert "two (Linear) | 100.0 KiB | 150.0 KiB | +50.0 KiB" in cells
    assert "one (Linear) | 150.0 KiB | two (Linear) | 150.0 KiB | 150.0 KiB | op0" in cells


def test_a_step_that_held_nothing_has_no_chart():
    page = Page(render(report(result("test_a", 100, 0))))
    assert "svg" not in dict(page.elements)
    assert "-100.0%" in page.texts_in("td")


def test_the_page_loads_nothing():
    source = render(report(result("test_a", 100, 150)))
    links = [v for _, at in Page(source).elements for k, v in at.items() if k in ("src", "href")]
    assert links == ["#regressed"]
    assert not re.search(r"url\(|@import|<script|<link", source)


def test_five_hundred_tests_are_a_list_with_the_worst_open():
    layers = [f"layer{n}" for n in range(25)]
    same = result("test_same", 100, 100, layers=layers)
    others = [replace(same, test=f"test_same[{n}]") for n in range(499)]
    source = render(report(*others, result("test_worse", 100, 200, layers=layers)))
    assert re.findall(r"<details( open)?>", source) == [" open"] + [""] * 499
    assert source.index("test_worse") < source.index("test_same")
    assert source.count(f"and {25 - 10} more") == 2 * 500
    assert len(source) < 500 * 8000
