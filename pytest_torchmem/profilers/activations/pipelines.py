"""Finds the layers of a model, or of an object that holds models without being one."""

from torch import nn

from pytest_torchmem.recording.tracking.containers import contents

# Deep enough for pipeline.stages[0].model, yet short of all that a logger can reach.
_DEEPEST = 4


def models_in(holder: object) -> dict[str, nn.Module]:
    """By the shortest path of attributes and keys that leads to each."""
    found: dict[str, nn.Module] = {}
    level, seen = {"": holder}, {id(holder): holder}
    for _ in range(_DEEPEST + 1):
        found |= {name: value for name, value in level.items() if isinstance(value, nn.Module)}
        outer, level = level, {}
        for name, value in outer.items():
            for key, part in contents(value, opens=lambda value: True) or ():
                if id(part) not in seen and not isinstance(part, str | int | float):
                    seen[id(part)] = level[f"{name}.{key}" if name else str(key)] = part
    return found


def layers_of(models: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """A shared layer keeps its first name, as in ``named_modules()``."""
    seen: set[nn.Module] = set()
    return {
        name: layer
        for prefix, model in models.items()
        for name, layer in model.named_modules(seen, prefix)
    }
