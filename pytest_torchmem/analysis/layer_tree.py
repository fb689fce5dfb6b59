"""The tree of modules: their names, and which of them a cost is charged to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from pytest_torchmem.analysis.attribution import Attribution, Cause
from pytest_torchmem.analysis.origins import CallPath
from pytest_torchmem.events import LayerSeen


class LayerTree:
    """Layers are known by number until the step has ended. This names them, and sums them up."""

    def __init__(
        self,
        layers: Mapping[int, LayerSeen],
        passed_in: Iterable[int],
        called: Iterable[int],
        state: Mapping[str, Attribution],
    ) -> None:
        """``passed_in`` are the layers that the user gave. ``state`` is summed over devices."""
        self.layers = layers
        self._parents: dict[int, dict[int, None]] = defaultdict(dict)
        for layer in layers.values():
            for _, child in layer.children:
                self._parents[child][layer.layer] = None
        self._charged: dict[CallPath, frozenset[int]] = {}
        self._ancestors: dict[int, frozenset[int]] = {}
        self._first_parent: dict[int, int] = {}
        self.names: dict[int, str] = {}
        self.roots: dict[int, int] = {}
        """For each layer that has a name, the model that it is named in."""
        self._name_all(dict.fromkeys(passed_in), called, state)

    def charged(self, cause: Cause) -> frozenset[int]:
        """The layers whose figures include this cause."""
        if owners := cause.owning_layers:
            return frozenset().union(*map(self._with_ancestors, owners))
        return self._layers_on_path(cause.origin.path) if cause.origin else frozenset()

    def innermost(self, cause: Cause) -> int | None:
        if owners := cause.owning_layers:
            # Of layers that share a tensor, any may have a name; the first one seen will do.
            return next((layer for layer in owners if layer in self.names), None)
        path = cause.origin.path if cause.origin else None
        while path is not None and path.layer not in self.names:
            path = path.caller
        return path.layer if path else None

    def _with_ancestors(self, layer: int) -> frozenset[int]:
        if layer not in self._ancestors:
            found, waiting = set(), [layer]
            while waiting:
                if (current := waiting.pop()) not in found:
                    found.add(current)
                    waiting += self._parents[current]
            self._ancestors[layer] = frozenset(found)
        return self._ancestors[layer]

    def _layers_on_path(self, path: CallPath) -> frozenset[int]:
        """The modules on the path, and the containers that they sit in, which are never called."""
        if path.layer is None or path.caller is None:
            return frozenset()
        if path not in self._charged:
            found = set(self._layers_on_path(path.caller))
            layer: int | None = path.layer
            while layer is not None and layer not in found:
                found.add(layer)
                layer = self._calling_parent(layer, path.caller.layer)
            self._charged[path] = frozenset(found)
        return self._charged[path]

    def _calling_parent(self, layer: int, caller: int | None) -> int | None:
        """A shared module is charged to the parent that called it, not to all that have it."""
        parents = self._parents[layer]
        if caller in parents:
            return caller
        under_caller = (parent for parent in parents if caller in self._with_ancestors(parent))
        return next(under_caller, self._first_parent.get(layer))

    def _name_all(
        self, passed_in: Mapping[int, None], called: Iterable[int], state: Mapping[str, Attribution]
    ) -> None:
        weights: Counter[int] = Counter()
        for cause, amount in state["weights"].amounts.items():
            weights.update(dict.fromkeys(self.charged(cause), amount))
        causes = (cause for attribution in state.values() for cause in attribution.amounts)
        stateful = (layer for cause in causes for layer in cause.owning_layers)
        roots = list(self._roots([*called, *passed_in, *stateful], passed_in, weights))
        if not roots:
            return
        main = max(roots, key=weights.__getitem__)
        self._name_tree(main, "")
        taken = set(self.names.values())
        numbers: Counter[str] = Counter()
        for root in roots:
            class_name = self.layers[root].class_name
            while root not in self.names:
                numbers[class_name] += 1
                name = class_name + (f"-{numbers[class_name]}" if numbers[class_name] > 1 else "")
                if name not in taken:
                    self._name_tree(root, name)

    def _roots(
        self, used: Iterable[int], passed_in: Mapping[int, None], weights: Mapping[int, int]
    ) -> Iterator[int]:
        # A wrapper that adds no weights, such as torch.compile's, does not rename the user's model.
        wrappers = {
            above
            for layer in passed_in
            for above in self._with_ancestors(layer)
            if above not in passed_in and weights[above] == weights[layer]
        }
        seen = set(wrappers)
        for layer in used:
            for candidate in sorted(self._with_ancestors(layer) - seen):
                seen.add(candidate)
                # A module may keep its own parent as a child; such a cycle still needs a root.
                if all(
                    parent in wrappers
                    or (parent >= candidate and candidate in self._with_ancestors(parent))
                    for parent in self._parents[candidate]
                ):
                    yield candidate

    def _name_tree(self, root: int, root_name: str) -> None:
        """Depth first, and the first name wins, as in ``named_modules()``."""
        waiting: list[tuple[int, str, int | None]] = [(root, root_name, None)]
        while waiting:
            layer, name, parent = waiting.pop()
            if layer not in self.names:
                self.names[layer], self.roots[layer] = name, root
                if parent is not None:
                    self._first_parent[layer] = parent
                waiting += [
                    (child, f"{name}.{own}" if name else own, layer)
                    for own, child in reversed(self.layers[layer].children)
                ]
