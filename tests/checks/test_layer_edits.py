"""One edit to a model is one cause, wherever its cost shows."""

import torch
from torch import nn

from pytest_torchmem import measure
from pytest_torchmem.baselines.entries import entry_of
from pytest_torchmem.checks.blame import layer_shares
from pytest_torchmem.checks.causes import causes_of
from pytest_torchmem.checks.grown_lines import grown_sources


def entry_for(*models, loss=torch.sum):
    batch = torch.ones(64, 8)
    with measure(*models) as measured:
        sum(loss(model(batch)) for model in models).backward()
    return entry_of(measured, automatic=False)


def chain(*middle, width=16, classes=4):
    first = nn.Linear(8, width)
    return nn.Sequential(first, *middle, nn.Tanh(), nn.Linear(width, classes))


def causes(before, after):
    found = causes_of(before, after, ["activations"])
    return [*found.main, *found.others]


def test_a_layer_in_the_middle_of_a_list_does_not_change_those_after_it():
    short, long = entry_for(chain()), entry_for(chain(nn.Sigmoid()))
    assert causes(short, long) == ["layer added: 1 (Sigmoid)"]
    assert causes(long, short) == ["layer removed: 1 (Sigmoid)"]
    shares = layer_shares("activations", short, long)
    assert [(one.layer, one.change) for one in shares] == [("1", 64 * 16 * 4)]


def test_the_children_of_a_moved_layer_move_with_it():
    def model(*first):
        return nn.Sequential(nn.Linear(8, 8), *first, nn.Sequential(nn.Tanh(), chain()))

    before, after = entry_for(model()), entry_for(model(nn.Sigmoid(), nn.Sigmoid()))
    assert causes(before, after) == ["layer added: 1-2 (Sigmoid)"]


def test_sizes_that_follow_from_a_width_are_told_with_it():
    def model(width):
        mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        return chain(nn.LayerNorm(width), *mlp, width=width)

    (cause,) = causes(entry_for(model(16)), entry_for(model(24)))
    assert "out_features 16 -> 24" in cause


def test_a_setting_of_another_layer_is_not_told_as_this_ones():
    assert causes(entry_for(chain(width=16)), entry_for(chain(width=24)))[0] == (
        "layer changed: 0 (Linear): out_features 16 -> 24 (and so did in_features elsewhere)"
    )


def test_a_larger_head_comes_before_the_loss_that_it_makes_larger():
    def loss(logits):
        return logits.log_softmax(-1).sum()

    before, after = (entry_for(chain(classes=n), loss=loss) for n in (100, 200))
    assert causes(before, after)[0] == "layer changed: 2 (Linear): out_features 100 -> 200"


def test_a_second_model_is_not_told_as_a_new_input():
    found = causes(entry_for(chain()), entry_for(chain(), chain()))
    assert found == ["layer added: Sequential (Sequential)"]


def test_a_layer_that_does_nothing_is_not_blamed_for_a_line():
    def entry(times, *middle):
        return entry_for(chain(*middle), loss=lambda y: y.repeat(1, times).exp().sum())

    assert causes(entry(8, nn.Identity()), entry(16))[0].startswith("larger tensor: aten::exp")


def test_a_figure_that_was_lowered_by_hand_is_blamed_on_no_layer():
    now = entry_for(chain())
    (cause,) = causes(now._replace(figures=now.figures | {"activations": 100}), now)
    assert cause.endswith("was it edited?")


def test_more_reserved_for_the_same_peak():
    entry = entry_for(chain())
    before, after = (entry._replace(figures=entry.figures | {"reserved": n}) for n in (2, 4))
    (cause,) = causes_of(before, after, ["reserved"]).main
    assert cause.startswith("the allocator reserves more")


def test_a_peak_that_moves_past_the_optimizer_does_not_make_its_state_new():
    def step(extra):
        model, batch = chain(width=64), torch.ones(64, 8)
        optimizer = torch.optim.Adam(model.parameters())
        with measure(model, optimizer) as measured:
            model(batch).sum().backward()
            optimizer.step()
            torch.empty(extra)
        return measured

    before, after = step(0), step(2**16)
    entries = (entry_of(one, automatic=False) for one in (before, after))
    assert [one.operator for one, _ in grown_sources("peak", after, *entries)] == ["aten::empty"]
