import pytest

from pytest_torchmem.checks.blame import LayerShare, edits_between, layer_shares, sources_behind
from pytest_torchmem.measurement import Source
from tests.checks.samples import entry, layer


def model(outside=0, block=0, leaf=0):
    layers = {
        "": layer("Net", peak=block + leaf),
        "block": layer("Block", peak=block + leaf),
        "block.fc": layer(peak=leaf),
    }
    return entry(layers, peak=outside + block + leaf)


def changes(before, after):
    return [(part.label, part.change) for part in layer_shares("peak", before, after)]


def test_growth_is_blamed_on_the_deepest_layer_alone():
    assert changes(model(5, 5, 10), model(5, 5, 40)) == [("block.fc (Linear)", 40 - 10)]


def test_what_children_do_not_explain_is_the_parents_own():
    assert changes(model(5, 5, 10), model(8, 25, 9)) == [
        ("block (Block) itself", 25 - 5),
        ("outside any layer", 8 - 5),
        ("block.fc (Linear)", 9 - 10),
    ]


def test_a_second_model_is_no_child_of_the_first():
    def models(student, teacher):
        layers = {"": layer("Net", peak=student), "Teacher": layer("Teacher", peak=teacher)}
        return entry(layers, peak=student + teacher)

    assert changes(models(50, 10), models(50, 30)) == [("Teacher (Teacher)", 30 - 10)]


@pytest.mark.parametrize(("outside", "itself"), [(0, 0), (0, 7), (500, 0)])
def test_a_child_that_is_named_after_its_class_is_blamed_once(outside, itself):
    def net(head):
        layers = {"": layer("Net", peak=itself + head), "Head": layer("Head", peak=head)}
        return entry(layers, peak=outside + itself + head)

    assert changes(net(10), net(30)) == [("Head (Head)", 30 - 10)]


def test_a_new_block_is_named_without_its_children():
    small = entry({"": layer("Net")})
    assert edits_between(small, model()) == (["block (Block)"], [], {})
    assert edits_between(model(), small) == ([], ["block (Block)"], {})


def test_changed_classes_settings_and_calls_are_told():
    before = entry({"a": layer("ReLU"), "b": layer(settings={"frozen": True}, calls=1)})
    after = entry({"a": layer("GELU"), "b": layer(calls=2)})
    assert edits_between(before, after).changed == {
        "a": "a (GELU): was ReLU",
        "b": "b (Linear): calls 1 -> 2, frozen True -> none",
    }


def test_the_line_as_large_as_the_growth_comes_first():
    old, new, elsewhere = (
        Source(amount, 1, "aten::mul", name, "net.py", line)
        for amount, name, line in ((900, "head", 1), (300, "head", 2), (5000, "stem", 3))
    )
    grown = [LayerShare("head", "head", 900, 900 + 300)]
    assert sources_behind([elsewhere, old, new], grown) == [new, old]
