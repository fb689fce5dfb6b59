"""What a test file's source could define on any machine, whatever it defined on this one."""

import ast
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_NAME_MAKERS = {"exec", "globals", "locals", "setattr", "vars"}
# Their attributes, such as torch.float16 and nn.ReLU, are the same everywhere.
_PORTABLE_MODULES = {"torch", "nn", "F", "functional", "optim"}


class DefinedTests:
    """Reads one test file. A ``scope`` names the classes around a test, outermost first."""

    def __init__(self, path: Path) -> None:
        # Importing the file has already warned of whatever is odd in it.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._tree = ast.parse(path.read_bytes())
        outside_tests = list(_walk(self._tree, enter_helpers=True))
        self._makes_names = any(
            (isinstance(node, ast.Name) and node.id in _NAME_MAKERS)
            or (isinstance(node, ast.alias) and node.name == "*")
            for node in outside_tests
        )
        self._attached = {
            node.attr
            for node in outside_tests
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }
        self._passed_to_calls = {
            argument.id
            for node in _walk(self._tree)
            if isinstance(node, ast.Call)
            for argument in node.args
            if isinstance(argument, ast.Name)
        }
        self._constants = _constants(self._tree)

    def may_gain_names(self, scope: Sequence[str]) -> bool:
        """Whether code could add names that the source does not spell out."""
        return self._makes_names or not self._passed_to_calls.isdisjoint(scope)

    def names(self, scope: Sequence[str]) -> set[str]:
        """All that any branch binds."""
        bound = {_bound(node) for body in self._find(scope) for node in _walk(body)}
        return {name for name in bound if name} | self._attached

    def fixed_arguments(self, scope: Sequence[str]) -> dict[str, set[str] | None]:
        """For each test, the arguments that it parametrizes; ``None`` if the values may vary."""
        around = [n for depth in range(len(scope)) for n in self._find(scope[: depth + 1])]
        fixed: dict[str, set[str] | None] = {}
        for body in self._find(scope):
            for node in _walk(body):
                if isinstance(node, _FUNCTIONS):
                    repeated = node.name in fixed
                    fixed[node.name] = None if repeated else self._arguments([*around, node])
        return fixed

    def _find(self, scope: Sequence[str]) -> list[ast.AST]:
        found: list[ast.AST] = [self._tree]
        for name in scope:
            inside = (node for outer in found for node in _walk(outer))
            found = [n for n in inside if isinstance(n, ast.ClassDef) and n.name == name]
        return found

    def _arguments(self, definitions: Iterable[ast.AST]) -> set[str] | None:
        arguments: set[str] = set()
        for call in (d for node in definitions for d in getattr(node, "decorator_list", ())):
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("mark.parametrize"):
                if not (call.args and self._all_fixed(call)):
                    return None
                for node in ast.walk(call.args[0]):
                    if isinstance(node, ast.Constant):
                        arguments.update(str(node.value).replace(",", " ").split())
        return arguments

    def _all_fixed(self, call: ast.Call) -> bool:
        keywords = (keyword.value for keyword in call.keywords if keyword.arg != "marks")
        return all(map(self._is_fixed, (*call.args, *keywords)))

    def _is_fixed(self, node: ast.AST | None) -> bool:
        match node:
            case ast.Constant():
                return True
            case ast.List(elts=parts) | ast.Tuple(elts=parts):
                return all(map(self._is_fixed, parts))
            case ast.Dict():
                return all(map(self._is_fixed, (*node.keys, *node.values)))
            case ast.UnaryOp():
                return self._is_fixed(node.operand)
            case ast.BinOp():
                return self._is_fixed(node.left) and self._is_fixed(node.right)
            case ast.Attribute(value=ast.Name(id=module)):
                return module in _PORTABLE_MODULES and not node.attr.startswith(("_", "has_"))
            case ast.Call():
                return ast.unparse(node.func) in ("pytest.param", "range") and self._all_fixed(node)
            case ast.Name(id=name) if name in self._constants:
                return self._is_fixed(self._constants[name])
        return False


def _walk(root: ast.AST, *, enter_helpers: bool = False) -> Iterator[ast.AST]:
    """The nodes of one scope, or with ``enter_helpers`` all that are not inside a test."""
    waiting = list(ast.iter_child_nodes(root))
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, _DEFINITIONS) or (
            enter_helpers and not node.name.startswith("test")
        ):
            waiting += ast.iter_child_nodes(node)


def _bound(node: ast.AST) -> str | None:
    if isinstance(node, _DEFINITIONS):
        return node.name
    if isinstance(node, ast.alias):
        return node.asname or node.name
    return node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else None


def _constants(tree: ast.Module) -> dict[str, ast.expr]:
    """Names that are assigned once, unconditionally, and used by nothing that could alter them."""
    uses = Counter(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("mark.parametrize"):
            uses.subtract(argument.id for argument in node.args if isinstance(argument, ast.Name))
    return {
        node.targets[0].id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign)
        and len(node.targets) == 1
        and isinstance(node.targets[0], ast.Name)
        and uses[node.targets[0].id] == 1
    }
