"""With all of a page unfolded, everything in it can be read."""

import pytest

from pytest_torchmem.measurement import BANDS

PAGES = ["first", "failures", "nothing", "errors", "bands", "program"]
SCHEMES = ["light", "dark"]


@pytest.mark.parametrize("width", [390, 600, 900, 1100, 1920])
@pytest.mark.parametrize("name", PAGES)
def test_no_text_is_cut_off_small_or_covered(open_report, name, width):
    page = open_report(name, width, unfold=True)
    assert page.evaluate("geometry.countTexts()") >= 3
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("geometry.cutOff()") == []
    assert page.evaluate("geometry.smallerThan(11)") == []
    assert page.evaluate("geometry.overlapping()") == []
    assert page.evaluate("geometry.brokenWords()") == []


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", PAGES)
def test_all_text_has_the_contrast_that_wcag_asks_for(open_report, name, scheme, width):
    page = open_report(name, width, scheme, unfold=True)
    assert page.evaluate("geometry.fainterThan(4.5)") == []


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_charts_lines_stand_out_on_every_band_and_the_background(open_report, scheme):
    chart = open_report("bands", scheme=scheme).locator(".timeline")
    contrasts = chart.evaluate("chart => geometry.lineContrasts(chart)")
    assert sorted(contrasts) == ["baseline", "budget", "peak"]
    for ratios in contrasts.values():
        assert len(ratios) == len(BANDS) + 1
        assert min(ratios) >= 3


@pytest.mark.parametrize("width", [390, 1280])
def test_the_chart_fills_its_plot_and_names_each_line_once(open_report, width):
    page = open_report("bands", width)
    plot, shapes = (
        page.locator(one).evaluate("one => one.getBoundingClientRect().toJSON()")
        for one in ("svg", "use")
    )
    assert plot["width"] > 250
    for side in ("left", "right", "bottom"):
        assert shapes[side] == pytest.approx(plot[side], abs=1)
    for label in ("peak 700.0 KiB", "budget 695.0 KiB", "baseline 690.0 KiB"):
        assert page.get_by_text(label, exact=True).filter(visible=True).count() == 1


def test_the_checks_notice_a_page_that_is_spoilt(open_report):
    page = open_report("bands", 390, "dark", unfold=True)
    spoilers = {
        "cutOff()": ".parts code { white-space: pre } wbr { display: none }",
        "smallerThan(11)": "svg text { font-size: 10px }",
        "fainterThan(4.5)": ".quiet { color: #555 }",
        "overlapping()": ".cause { margin-top: -12px }",
        "brokenWords()": ".name code { display: block; width: 30px }",
    }
    for check, style in spoilers.items():
        page.add_style_tag(content=style)
        assert page.evaluate(f"geometry.{check}") != [], check
