"""What the statement on a source line does with variables."""

import ast
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from math import inf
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
    passes_on: tuple[str, ...] = ()
    """Those that certainly do, as in ``return x.sum(), x``."""
    needs: frozenset[str] = frozenset()
    """The variables that it needs whole, unlike ``output`` in ``output.loss``."""
    stores_in: str = ""
    """The attribute or container that gets its value, which then outlives the function."""
    returns: bool = False
    has_source: bool = True
    last_lineno: int = 0
    """With its body, if it has one."""


class _Move(NamedTuple):
    """A statement that only moves values, such as ``return x``. The recorder does not mark it."""

    statement: Statement
    body: range
    """The lines of the block that it is in."""


class Statements:
    """Parses each file once."""

    def __init__(self) -> None:
        self._files: dict[str, dict[int, tuple[ast.stmt, int]]] = {}
        self._moves: dict[tuple[str, int], list[_Move]] = defaultdict(list)
        self._known: dict[SourceLine, Statement] = {}

    def at(self, line: SourceLine) -> Statement:
        if line not in self._known:
            if line.filename not in self._files:
                self._parse(line.filename)
            if found := self._files[line.filename].get(line.lineno):
                self._known[line] = _describe(line.filename, *found)
            else:
                self._known[line] = Statement(line, (line.filename, 0), has_source=False)
        return self._known[line]

    def skipped(self, last: Statement, following: Statement | None) -> Iterator[Statement]:
        """The moves that must have run between two statements, or after a function's last."""
        if last.returns:
            return
        start = last.line.lineno
        later = [one for one in self._moves[last.function] if one.statement.line.lineno > start]
        target = following.line.lineno if following else 0
        # Going back is to the head of a loop, or to a `with` as it ends.
        stop = inf if not following else target if target > start else following.last_lineno + 1
        for statement, body in later:
            if statement.line.lineno < stop and (start in body or target in body):
                yield statement
                if statement.returns:
                    return
        if not following:
            # It is in a branch, and which one was taken is not known.
            yield from [one.statement for one in later if one.statement.returns][:1]

    def _parse(self, filename: str) -> None:
        by_line = self._files[filename] = {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse("".join(linecache.getlines(filename)))
        except (SyntaxError, ValueError):
            return
        for node, function, body in _statements_in(tree, 0):
            by_line.update(dict.fromkeys(_lines_of(node, node), (node, function)))
            if _only_moves(node):
                move = _Move(_describe(filename, node, function), body)
                self._moves[filename, function].append(move)


def _statements_in(parent: ast.AST, function: int) -> Iterator[tuple[ast.stmt, int, range]]:
    """In order, each with the line of its function, and the lines of its block."""
    if isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef):
        function = parent.lineno
    for _, nodes in ast.iter_fields(parent):
        for node in nodes if isinstance(nodes, list) else ():
            if isinstance(node, ast.stmt):
                yield node, function, _lines_of(nodes[0], nodes[-1])
            if isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case):
                yield from _statements_in(node, function)


def _lines_of(first: ast.stmt, last: ast.stmt) -> range:
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)


def _only_moves(node: ast.stmt) -> bool:
    plain = ast.Name | ast.Tuple | ast.List | ast.Constant | ast.expr_context
    if not isinstance(node, ast.Assign | ast.Return):
        return False
    return all(isinstance(one, plain) for one in ast.walk(node) if one is not node)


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
        last_lineno=node.end_lineno or node.lineno,
        assigns=tuple(place.id for place in places if isinstance(place, ast.Name)),
        uses=tuple(name for value in values if value for name in _names(value)),
        passes_on=tuple(
            one.id
            for value in values
            if value
            for one in _places(value)
            if isinstance(one, ast.Name) and not isinstance(node, ast.AugAssign)
        ),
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
