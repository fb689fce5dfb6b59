import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_torchmem.baselines.entries import Entry, EntryKey, FirstCall, LayerEntry
from pytest_torchmem.baselines.file_format import BaselineFile, dumps, loads
from pytest_torchmem.errors import BaselineError
from tests.checks.samples import entry, key, layer

# Users have files like these in their repositories. They must never be edited or regenerated.
TEXT = (Path(__file__).parent / "format_1.json").read_text(encoding="utf-8")
TEXT_2 = (Path(__file__).parent / "format_2.json").read_text(encoding="utf-8")
TEXT_3 = (Path(__file__).parent / "format_3.json").read_text(encoding="utf-8")


def test_a_file_of_version_1_opens_whole():
    test = "TestNet::test_step[a::b]"
    sizes = ["weights", "buffers", "gradients", "optimizer", "activations", "peak", "retained"]
    figures = {name: n for n, name in enumerate(sizes, start=1)} | {"leak": 8, "communication": 13}
    figures |= {"flops_forward": 9, "flops_backward": 10, "flops_optimizer": 11, "flops": 30}
    settings = {"dtype": "float32", "eps": 1e-5, "frozen": True, "stride": [2, 2]}
    layers = {
        "": LayerEntry("Net", {}, {"calls": 1, "peak": 6}),
        "stem": LayerEntry("Conv2d", settings, {"leak": -2}),
    }
    environment = {"platform": "linux-x86_64", "torch": "2.13.0+cpu"}
    assert loads(TEXT) == BaselineFile(
        {
            EntryKey(test, "step", "cpu"): Entry(figures, layers, environment),
            EntryKey(test, "step", "simulated:a100-80gb"): Entry({"peak": 512}, {}, {}),
            EntryKey("test_unmarked", "step", "cuda"): Entry(
                {"peak": 1024}, {}, {}, automatic=True
            ),
        },
        "tests/test_net.py",
    )


def test_a_file_of_version_2_opens_whole():
    lines = {"aten::ones in net.py: return torch.ones(512)": 2048}
    first_call = FirstCall("retained", lines, {"peak": 4096, "retained": 2048})
    environment = {"threads": "2", "torchmem revision": "2"}
    layers = {"": LayerEntry("Net", {}, {"peak": 200})}
    ranges = {"flops": (0, 64), "peak": (50, 300)}
    assert loads(TEXT_2).entries == {
        key("test_cached"): Entry({"peak": 1024}, {}, environment, runs=3, first_call=first_call),
        key("test_random"): Entry({"peak": 200}, layers, {}, True, runs=5, ranges=ranges),
    }


def test_a_file_of_version_3_opens_whole():
    fc = LayerEntry("Linear", {"in_features": 8}, {"calls": 1, "peak": 10} | flops(3, 6))
    block = LayerEntry("Block", {}, {"calls": 1, "peak": 5 + 2 * 10} | flops(2 * 3, 2 * 6))
    layers = {f"blocks.{n}.{name}": fc for n in (0, 1, 3) for name in ("down", "up")}
    layers |= {f"blocks.{n}": block for n in (0, 1, 3)}
    layers |= {"blocks": LayerEntry("ModuleList", {}, {"peak": 3 * 25} | flops(3 * 6, 3 * 12))}
    layers |= {"{odd}": LayerEntry("Identity", {}, {})}
    layers |= {"": LayerEntry("Net", {}, {"calls": 1, "peak": 75 - 10} | flops(18, 36))}
    layers |= {"Teacher": LayerEntry("Teacher", {}, {"peak": 100})}
    assert loads(TEXT_3).entries == {
        key("test_merged"): Entry({"peak": 1}, {}, {}, lines={}, conflict=True),
        key("test_step"): Entry(
            {"flops": 54, "peak": 65 + 100},
            layers,
            {"torchmem revision": "2"},
            degrees={"peak": 2},
            setup={"input x": "float32[2, 8]"},
            lines={"aten::linear: x = self.up(x)": {"flops": 54, "peak": 60}},
        ),
    }


def flops(forward, backward):
    return {"flops": forward + backward, "flops_forward": forward, "flops_backward": backward}


def test_it_is_written_back_the_same_in_any_order():
    entries, test_file = loads(TEXT_3)
    reordered = {
        key: one._replace(layers=dict(reversed(one.layers.items())))
        for key, one in reversed(entries.items())
    }
    assert dumps(BaselineFile(reordered, test_file)) == TEXT_3


@pytest.mark.parametrize("text", [TEXT, TEXT_2], ids=["1", "2"])
def test_an_older_file_loses_nothing_when_it_is_rewritten(text):
    assert loads(dumps(loads(text))) == loads(text)


PARTS = st.sampled_from(["0", "1", "2", "007", "fc", "Net", "1-2", "{0-1}", "\\", "a,b", "", "é"])
AMOUNTS = st.dictionaries(
    st.sampled_from(["calls", "peak", "flops", "flops_forward"]), st.sampled_from([-1, 1, 2])
)
LAYERS = st.builds(LayerEntry, st.just("Net"), st.sampled_from([{}, {"p": 1}]), AMOUNTS)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.dictionaries(st.lists(PARTS, max_size=3).map(".".join), LAYERS, max_size=25))
def test_any_layers_survive(layers):
    contents = BaselineFile({key(): entry(layers)})
    assert loads(dumps(contents)) == contents


def test_more_layers_of_the_same_kind_take_no_more_lines():
    def text(count):
        layers = {f"layers.{n}.{name}": layer(peak=8) for n in range(count) for name in "qkv"}
        return dumps(BaselineFile({key(): entry(layers)}))

    assert text(80) == text(20).replace("{0-19}", "{0-79}")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{0-1,3}"', '{1-0}"', "'{1-0}' is not a list of names and ranges"),
        ('{0-1,3}"', '{0-1"', "'{0-1' is not a list of names and ranges"),
        ('{0-1,3}"', '{0-1,1}"', "has the layer 'blocks.1' twice"),
        ('{0-1,3}"', '{0-999999999}.{0-999999999}"', "over 2,000,000 layers"),
        ('"by_layer"', '"layers": {}, "by_layer"', "has both layers and by_layer"),
        ('"peak": 60', '"weights": 60', "unknown key 'weights'"),
        ('"peak": 2\n', '"peak": "2"\n', "degrees > peak should be a whole number"),
        ('"float32[2, 8]"', "[2, 8]", "input x should be a text"),
        ('"conflict": true', '"conflict": 1', "conflict should be true or false"),
    ],
)
def test_damage_to_what_version_3_adds(old, new, message):
    with pytest.raises(BaselineError, match=re.escape(message)):
        loads(TEXT_3.replace(old, new))


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps(json.loads(TEXT, object_pairs_hook=lambda p: dict(p[::-1])), indent="\t"),
    ],
    ids=["bom", "utf-16", "crlf", "tabs-and-other-order"],
)
def test_however_it_was_saved_it_reads_the_same(data):
    assert loads(data) == loads(TEXT)


def test_any_name_survives():
    contents = BaselineFile({key('test["\\\n\ud800é]', "a b"): entry()})
    assert loads(dumps(contents).encode()) == contents


PEAK = "test_unmarked > step > cuda > peak should be"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('  "tests"', '<<<<<<< HEAD\n  "tests"', "line 4: an unresolved merge conflict. Mend"),
        ('"tests": {', '"tests" {', "line 4: not JSON"),
        (TEXT, "", "line 1: not JSON"),
        (TEXT, "[1]", "the file should be an object, but is a list"),
        (
            '_version": 1',
            '_version": 4, "new": 1',
            "version 4, and this release reads up to 3. Upg",
        ),
        ('_version": 1', '_version": "1"', 'format_version should be 1, 2 or 3, but is "1"'),
        ("1024", '"1 KiB"', f'{PEAK} a whole number, 0 or more, but is "1 KiB"'),
        ("1024", "-1", f"{PEAK} a whole number"),
        ("1024", "NaN", f"{PEAK} a whole number"),
        ("1024", "true", f"{PEAK} a whole number"),
        ("1024", "9" * 400, f"{PEAK} at most"),
        ('"peak": 1024', '"paek": 1024', "unknown key 'paek'. Did you mean 'peak'?"),
        ('"peak": 1024', '"peak": 1, "peak": 2', "'peak' appears twice"),
        ('"peak": 1024', "", "should be at least one figure"),
        ('"class": "Net", ', "", "layer '' > class should be a text, but is missing"),
        ('"automatic": true', '"automatic": "yes"', "automatic should be true or false"),
        ("[2, 2]", "[" * (33 - 8) + "]" * (33 - 8), "deeper than the limit of 32 levels"),
        (TEXT, "[" * 10**6, "deeper than the limit of 32 levels"),
    ],
    ids=lambda text: text[:20],
)
def test_damage_is_named_with_its_place(old, new, message):
    with pytest.raises(BaselineError, match=re.escape(message)):
        loads(TEXT.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[50, 300]", "[300, 50]", "peak > its second number should be a whole number, 300 or"),
        ("[50, 300]", "300", "peak should be the least and the most that is allowed, but is 300"),
        ('"flops": [', '"flop": [', "Did you mean 'flops'?"),
        ('"runs": 5', '"runs": 0', "runs should be a whole number, 2 or more"),
        ('"figure": "retained"', '"figure": []', "figure should be a figure that is known by line"),
        ("4096", '"4 KiB"', "first_call > peak should be a whole number"),
    ],
)
def test_damage_to_what_version_2_adds(old, new, message):
    with pytest.raises(BaselineError, match=re.escape(message)):
        loads(TEXT_2.replace(old, new))
