"""What the statement on a source line does with variables."""

import ast
import linecache
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from pytest_torchmem.events import SourceLine

_METADATA = {"shape", "size", "dtype", "device", "ndim", "dim", "numel", "requires_grad"}
_STORING_METHODS = {"append", "appendleft", "extend", "insert", "setdefault"}


class Statement(NamedTuple):
    """A simple statement, or the header of a compound one."""

    line: SourceLine
    function: tuple[str, int]
    """The file and the line of the ``def`` around it."""
    assigns: tuple[str, ...] = ()
    """The variables that it gives a value, or deletes."""
    uses: tuple[str, ...] = ()
    """The variables whose tensors may end up in its value."""
    needs: frozenset[str] = frozenset()
    """The variables that it needs whole, unlike ``output`` in ``output.loss``."""
    stores_in: str = ""
    """The attribute or container that gets its value, which then outlives the function."""
    returns: bool = False
    has_source: bool = True


class Statements:
    """Parses each file once."""

    def __init__(self) -> None:
        self._files: dict[str, dict[int, tuple[ast.stmt, int]]] = {}
        self._known: dict[SourceLine, Statement] = {}

    def at(self, line: SourceLine) -> Statement:
        if line not in self._known:
            if line.filename not in self._files:
                self._files[line.filename] = _by_line(line.filename)
            if found := self._files[line.filename].get(line.lineno):
                self._known[line] = _describe(line.filename, *found)
            else:
                self._known[line] = Statement(line, (line.filename, 0), has_source=False)
        return self._known[line]


def _by_line(filename: str) -> dict[int, tuple[ast.stmt, int]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return {}
    found = {}
    waiting: list[tuple[ast.AST, int]] = [(tree, 0)]
    while waiting:
        node, function = waiting.pop()
        if isinstance(node, ast.stmt):
            for lineno in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                found[lineno] = node, function
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            function = node.lineno
        inner = (one for one in ast.iter_child_nodes(node) if not isinstance(one, ast.expr))
        waiting += ((one, function) for one in inner)
    return found


def _describe(filename: str, node: ast.stmt, function: int) -> Statement:
    statement = Statement(SourceLine(filename, node.lineno), (filename, function))
    targets: list[ast.expr] = []
    values: list[ast.expr | None] = []
    match node:
        case ast.Assign():
            targets, values = node.targets, [node.value]
        case ast.AnnAssign():
            targets, values = [node.target], [node.value]
        case ast.AugAssign():
            targets, values = [node.target], [node.target, node.value]
        case ast.Delete():
            targets = node.targets
        case ast.Return():
            values, statement = [node.value], statement._replace(returns=True)
        case ast.Expr(ast.Call(ast.Attribute(container, method), arguments)):
            if method in _STORING_METHODS:
                values = [*arguments]
                statement = statement._replace(stores_in=ast.unparse(container))
    places = [place for target in targets for place in _places(target)]
    if stored := [place for place in places if not isinstance(place, ast.Name)]:
        place = stored[0].value if isinstance(stored[0], ast.Subscript) else stored[0]
        statement = statement._replace(stores_in=ast.unparse(place))
    return statement._replace(
        assigns=tuple(place.id for place in places if isinstance(place, ast.Name)),
        uses=tuple(name for value in values if value for name in _names(value)),
        needs=frozenset(name for one in _own_expressions(node) for name in _needed(one)),
    )


def _own_expressions(node: ast.stmt) -> Iterator[ast.AST]:
    return (one for one in ast.iter_child_nodes(node) if isinstance(one, ast.expr | ast.withitem))


def _needed(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(name, ast.Load()) | ast.Call(ast.Attribute(ast.Name(name))):
            yield name
        case ast.Attribute(ast.Name(), attribute) if attribute not in _METADATA:
            return
        case ast.Subscript(ast.Name(), ast.Constant()):
            return
    for child in ast.iter_child_nodes(node):
        yield from _needed(child)


def _places(target: ast.expr) -> Iterator[ast.expr]:
    if isinstance(target, ast.Tuple | ast.List):
        for element in target.elts:
            yield from _places(element)
    else:
        yield target.value if isinstance(target, ast.Starred) else target


def _names(node: ast.AST) -> Iterator[str]:
    """Those whose tensors may end up in the value."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Attribute) and node.attr in _METADATA):
        for child in ast.iter_child_nodes(node):
            yield from _names(child)
