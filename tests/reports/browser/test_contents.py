"""What a reader sees first, and what opens."""

import re

import pytest

SUMMARIES = ".measurement > summary"


def measurement(page, test):
    return page.locator(".measurement", has=page.locator(".name code", has_text=re.compile(test)))


def opened(page, test):
    found = measurement(page, test)
    found.locator("> summary").click()
    return found


def section(parent, title):
    return parent.locator(".section", has=parent.page.locator("h3", has_text=title))


def text_of(locator):
    return " ".join(locator.inner_text().split())


def test_twelve_failures_are_on_one_screen_each_with_a_cause_and_its_memory(open_report):
    page = open_report("failures")
    assert page.locator(".measurement[open]").count() == 0
    rows = page.locator(SUMMARIES, has=page.locator(".change.bad")).all()
    assert len(rows) == 12
    for row in rows:
        box = row.bounding_box()
        assert box["y"] + box["height"] <= page.viewport_size["height"]
        assert row.locator(".cause").first.is_visible()
        assert re.search(r"\d [KMG]iB", text_of(row.locator(".findings")))


@pytest.mark.parametrize(
    ("test", "said"),
    [
        ("test_batch", r"the input grew.*\[64, 128\].*\[512, 128\] peak .*iB → .*iB \+"),
        ("test_leak", rf"history\[\d\] holds .* leak per step 0 B → {256 * 10 * 4 / 1024} KiB"),
        ("test_budget", r"peak 6.0 MiB > 4.0 MiB 2.0 MiB over peak 3.0 MiB → 6.0 MiB \+100.0%"),
        ("test_more_work", r"\+50.0% peak 64.0 KiB 0%"),
        ("test_attention", r"peak grows as n → n² degree \+1"),
        ("test_long_context", r"as n².* peak at n=8,192 \S+ GiB > 64.0 MiB \S+ GiB over"),
        ("test_lost", r"flops is no longer measured.* flops was \S+ MFLOP lost"),
        ("test_missing", r"new or renamed.* peak \S+ KiB missing"),
    ],
)
def test_a_closed_row_tells_its_failure(open_report, test, said):
    assert re.search(said, text_of(measurement(open_report("failures"), test)))


@pytest.mark.parametrize("width", [390, 1280])
def test_a_first_run_is_ranked_with_bars_to_scale(open_report, width):
    page = open_report("first", width, unfold=True)
    names = [name.partition("::")[2] for name in page.locator(".name code").all_inner_texts()]
    assert (names[0], names[-1]) == ("test_simulated", "test_empty")
    assert [name[10:] for name in names if "alike" in name] == ["[9]", "[10]", "[100]"]
    peaks, widths = [], []
    for one in page.locator(".measurement").all()[:-1]:
        row = one.locator(".figures").last.locator("tr", has_text="peak")
        peaks.append(int(re.sub(r"\D", "", row.get_attribute("title"))))
        widths.append(one.locator(".bar i").evaluate("bar => bar.getBoundingClientRect().width"))
    assert peaks == sorted(peaks, reverse=True)
    assert widths[0] > 80
    assert widths == pytest.approx([widths[0] * peak / peaks[0] for peak in peaks], abs=0.5)
    assert open_report("first", width).locator(".measurement[open]").count() == 0


def test_a_change_lists_only_what_grew(open_report):
    change = section(opened(open_report("failures"), "test_batch"), "Change in").first
    assert "peak" in text_of(change.locator("h3"))
    amounts = change.locator("td:first-child").all_inner_texts()
    assert amounts
    assert all(amount.startswith("+") for amount in amounts)
    assert "(weights)" not in change.text_content()


def test_repeated_layers_are_summed_and_the_rest_opens(open_report):
    alive = section(opened(open_report("failures"), "test_transformer"), "Alive at the peak")
    layers, lines = alive.locator(".parts").all()
    assert "layers.0-7.linear1 (Linear)" in text_of(layers)
    assert not re.search(r"layers\.\d\.linear1", layers.text_content())
    rows, more = lines.locator("tr").filter(visible=True), lines.locator("summary")
    before, promised = rows.count(), int(text_of(more).split()[0])
    more.click()
    assert rows.count() == before + promised > before


@pytest.mark.parametrize("width", [390, 1280])
def test_layers_and_lines_are_in_boxes_of_their_own_and_explained(open_report, width):
    body = opened(open_report("failures", width), "test_transformer")
    layers, lines = section(body, "Alive at the peak").locator(".parts").all()
    assert text_of(layers).startswith("By layer Each without its children.")
    assert text_of(lines).startswith("By source line The same bytes")
    one, other = layers.bounding_box(), lines.bounding_box()
    assert other["x"] - one["x"] - one["width"] >= 20 or other["y"] - one["y"] - one["height"] >= 8
    assert layers.evaluate("box => getComputedStyle(box).borderRightWidth") == "1px"
    assert "total is the sum of weights, buffers, gradients, optimizer and act" in text_of(body)


def test_a_curve_has_its_points_its_degree_and_its_budget(open_report):
    page = open_report("failures")
    peak = opened(page, "test_long_context").locator(".growth").first
    assert text_of(peak.locator("h4")) == "peak grows as n² exact"
    assert "budget 64.0 MiB at n=8,192" in text_of(peak)
    dots = [dot.bounding_box() for dot in peak.locator("circle:not(.budget)").all()]
    budget = peak.locator("circle.budget").bounding_box()
    assert len(dots) == 5
    assert all(dot["x"] < budget["x"] and dot["y"] > budget["y"] for dot in dots)
    risen = opened(page, "test_attention").locator(".growth h4").first
    assert text_of(risen) == "peak grows as n² was n exact"
    rough = text_of(opened(page, "test_loop").locator(".growth").first)
    assert re.search(r"estimate .* about \S+ .iB at n=4,000", rough)


def test_a_passing_test_has_advice_too(open_report):
    advice = section(opened(open_report("failures"), "test_transformer"), "Ways to lower the peak")
    row = advice.locator("tr", has=advice.page.locator(".tag", has_text="checkpoint"))
    assert re.match(r"\N{MINUS SIGN}\S+ MiB .*layers.0-7", text_of(row))
    assert text_of(row.locator("code")).startswith("torch.utils.checkpoint")


def test_a_program_has_a_row_for_each_verdict_with_its_advice(open_report):
    page = open_report("program")
    assert page.locator("h2").all_inner_texts()[0] == "Does not fit"
    small, large = page.locator(".measurement").all()
    assert re.search(r"may need more .* 20.0 GiB > 15.0 GiB 5.0 GiB over", text_of(small))
    assert re.search(r"Ways to lower the peak .*3.0 GiB checkpoint base_model", text_of(small))
    large.locator("> summary").click()
    assert "reserved 79.0 GiB 20.0 GiB 59.0 GiB left" in text_of(large)
    assert "may need more" not in text_of(large)
    assert small.locator("text.budget").text_content() == "usable 15.0 GiB"
    assert text_of(page.locator(".note.bad")) == "no verdict: train.py exited with status 1."


def test_errors_come_first_and_an_empty_run_says_so(open_report):
    page = open_report("errors", 390)
    error = page.locator(".note.bad", has_text="cannot read")
    assert error.bounding_box()["y"] < page.locator(SUMMARIES).bounding_box()["y"]
    assert "no measurement was checked" in text_of(open_report("nothing").locator("header"))
