"""What holds for all three formats."""

import json

import pytest

from pytest_torchmem.reports import html_report, json_report, markdown_report
from pytest_torchmem.text.tables import printable
from tests.reports.samples import Page, report, result
from tests.reports.test_markdown_report import rendered

AWKWARD = [
    "<b>x</b></code></summary></details>",
    '"><i title="',
    "a|b",
    r"a\|b\\",
    "`a` `` ``` b`",
    "*a* _b_ ~~c~~ [d](e) @f #1 :tada: $g$ &amp;",
    "{{ 7 * 7 }}",
    "a\n\n```\n# b\x1b[0m",
    "\udc80 \N{GREEK SMALL LETTER ALPHA}",
]


def named(text, tmp_path):
    source = tmp_path / "net.py"
    source.write_text(printable(text), encoding="utf-8")
    keywords = {"name": text, "layers": [text], "notes": [text], "filename": str(source)}
    return report(result(text, 100, 200, **keywords), errors=[text])


@pytest.mark.parametrize("text", AWKWARD, ids=range(len(AWKWARD)))
@pytest.mark.parametrize(
    "page_of",
    [
        lambda report: rendered(markdown_report.render(report).encode().decode()),
        lambda report: Page(html_report.render(report).encode().decode()),
    ],
    ids=["markdown", "html"],
)
def test_users_text_stays_text(page_of, text, tmp_path_factory):
    page = page_of(named(text, tmp_path_factory.mktemp("awkward")))
    plain = page_of(named("plain", tmp_path_factory.mktemp("other")))
    assert page.elements == plain.elements
    texts, plain_texts = (" ".join(text for _, text in p.texts) for p in (page, plain))
    assert texts.count(printable(text)) == plain_texts.count("plain") >= 7


@pytest.mark.parametrize("text", AWKWARD, ids=range(len(AWKWARD)))
def test_json_keeps_users_text_as_it_is(text, tmp_path):
    (found,) = json.loads(json_report.render(named(text, tmp_path)).encode())["measurements"]
    assert (found["test"], found["name"], found["notes"]) == (f"test_net.py::{text}", text, [text])
    assert found["changes"]["peak"]["layers"][0]["layer"] == text


@pytest.mark.parametrize("device", ["cpu", "cuda", "simulated:a100-80gb"])
def test_only_simulated_figures_are_called_predicted(device):
    predicted = device.startswith("simulated")
    made = report(result("a", 100, 200, device=device), result("b", 100, 100, device=device))
    found = json.loads(json_report.render(made))["measurements"]
    assert [one["predicted"] for one in found] == [predicted] * 2
    assert markdown_report.render(made).count("peak (predicted)") == predicted * (2 + 1)
    page = Page(html_report.render(made))
    titles = [*page.texts_in("h3"), *(t for t in page.texts_in("th") if t.startswith("figure"))]
    assert ["(predicted)" in title for title in titles] == [predicted] * (3 + 2)
    assert page.texts_in("span").count("peak (predicted)") == predicted * 2


def test_json_says_how_many_rows_it_left_out():
    made = report(result("test_a", 100, 200, layers=[f"layer{n}" for n in range(25)]))
    change = json.loads(json_report.render(made))["measurements"][0]["changes"]["peak"]
    assert change["layers"][0] == {"layer": "layer0", "baseline": 100 * 1024, "now": 200 * 1024}
    assert (len(change["layers"]), change["more_layers"]) == (20, 25 - 20)
    assert (len(change["lines"]), change["more_lines"]) == (20, 25 - 20)
