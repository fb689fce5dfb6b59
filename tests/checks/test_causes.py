"""Any two entries get an explanation, since `torchmem diff` reads whatever a file holds."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_torchmem.baselines.entries import Entry, LayerEntry
from pytest_torchmem.checks.causes import MOST_CAUSES, causes_of

FIGURES = st.sampled_from(["weights", "activations", "peak", "leak", "flops", "flops_forward"])
AMOUNTS = st.dictionaries(FIGURES, st.sampled_from([0, 1, 1000, 2000, 10**12]), min_size=1)
NAMES = st.lists(st.sampled_from(["0", "1", "2", "a", "Net", ""]), max_size=3).map(".".join)
SETTINGS = st.dictionaries(
    st.sampled_from(["width", "frozen", "stride", "checkpointing"]),
    st.sampled_from([1, 2, True, "", [1, 1], None]),
    max_size=2,
)
LAYERS = st.builds(LayerEntry, st.sampled_from(["Net", "Linear", ""]), SETTINGS, AMOUNTS)
SETUP = st.dictionaries(
    st.sampled_from(
        [
            *("input x", "input y of Net", "tracked tensor 1", "checkpointing", "autocast", ""),
            *("optimizer", "optimizer steps", "attention kernel", "gradient mode in 0"),
        ]
    ),
    st.sampled_from(["float32[2, 8]", "int64[4]", "float32[]", "float32", "on", ""]),
    max_size=4,
)
LINES = st.dictionaries(st.sampled_from(["aten::mm: a", "aten::mm: b", "aten::exp", ""]), AMOUNTS)
ENTRIES = st.builds(
    Entry,
    AMOUNTS,
    st.dictionaries(NAMES, LAYERS, max_size=5),
    st.just({}),
    degrees=st.dictionaries(FIGURES, st.integers(0, 2), max_size=2),
    setup=SETUP,
    lines=st.none() | LINES,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(ENTRIES, ENTRIES)
def test_there_are_at_most_two_causes_and_none_is_empty(old, new):
    moved = {f for f in (*old.figures, *new.figures) if old.figures.get(f) != new.figures.get(f)}
    causes = causes_of(old, new, moved)
    assert len(causes.main) <= MOST_CAUSES
    assert all([*causes.main, *causes.others])
    assert causes_of(new, new, ()) == ([], [], False)
