"""The table of layers in a printed measurement."""

from collections.abc import Mapping

from pytest_torchmem.figures import Layer, unit_of
from pytest_torchmem.text.tables import layer_label, shorten, table


def layer_lines(layers: Mapping[str, Layer], most: int) -> list[str]:
    columns = ("weights", "activations", "peak", "flops")
    largest = set(sorted(layers, key=lambda name: -layers[name].peak)[:most])
    rows = []
    for name, layer in layers.items():
        if name in largest:
            known = {c: n for c in columns if (n := getattr(layer, c)) is not None}
            cells = [unit_of(c).format(known[c]) if c in known else "-" for c in columns]
            rows.append([shorten(layer_label(name, layer.class_name), 30), *cells])
    lines = table(rows, "<>>>>", ["layer", *columns])
    if len(layers) > len(rows):
        lines.append(f"and {len(layers) - len(rows)} smaller ones in .layers")
    return lines
