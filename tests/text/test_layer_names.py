import pytest
from torch import nn

from pytest_torchmem import measure
from pytest_torchmem.text.layer_names import one_name_for, repeated, told_apart


def fold(sizes):
    return [one_name_for(group) for group in repeated(sizes, str, sizes.get)]


@pytest.mark.parametrize(
    ("indices", "name"),
    [(range(32), "0-31"), ([0, 1, 5], "0-1,5"), (range(0, 20, 2), "*"), ([7], "7")],
)
def test_repeated_layers_get_one_name(indices, name):
    assert fold({f"layers.{n}.fc2 (Linear)": 1 for n in indices}) == [f"layers.{name}.fc2 (Linear)"]


def test_one_that_dwarfs_the_others_keeps_its_own_name():
    sizes = {f"layers.{n} (Block)": 100 if n == 3 else 1 for n in range(4)}
    assert fold(sizes) == ["layers.3 (Block)", "layers.0-2 (Block)"]


def test_a_short_name_keeps_what_tells_it_apart():
    start = "base_model.model.unet.up_blocks"
    labels = [f"{start}.1.attentions.0.{part}.to_out.proj (Linear)" for part in ("attn1", "attn2")]
    labels += [f"{owner}.very.long.way.to.the.head (Head)" for owner in ("student", "teacher")]
    assert told_apart(labels, 20) == [
        "...up_blocks.1.attentions.0.attn1...proj (Linear)",
        "...up_blocks.1.attentions.0.attn2...proj (Linear)",
        "student...head (Head)",
        "teacher...head (Head)",
    ]
    assert told_apart(labels, 80) == labels


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.base_model = model


def test_a_printed_measurement_has_no_rows_for_wrappers_or_repeats():
    net = nn.Module()
    net.head = nn.Linear(64, 256, bias=False)
    net.blocks = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(16))
    with measure(Wrapper(Wrapper(Wrapper(net)))) as step:
        pass
    step_lines = str(step).split("\n\n")[1].splitlines()
    assert [" ".join(line.split()[:4]) for line in step_lines[1:-1]] == [
        f"(model) (Wrapper) {(16 + 4) * 16:.1f} KiB",
        f"...base_model.base_model.head (Linear) {4 * 16:.1f} KiB",
        f"...blocks.0-15 (Linear) {16 * 16:.1f} KiB",
    ]


@pytest.mark.parametrize("name", ["01", "\N{ARABIC-INDIC DIGIT ONE}", "9" * 5000], ids=len)
def test_only_a_plain_number_is_an_index(name):
    assert repeated(["1", name], str) == [["1"], [name]]
