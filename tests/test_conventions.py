"""The rules of docs/contributing.md that neither ruff nor the import contracts can check."""

import ast
from collections import Counter
from pathlib import Path

import pytest_torchmem

PACKAGE = Path(pytest_torchmem.__file__).parent
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
}


def nodes(*kinds):
    return [(file, n) for file, tree in TREES.items() for n in ast.walk(tree) if type(n) in kinds]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for _, node in nodes(ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_class_of_some_size_says_what_it_is_for():
    large = [node for _, node in nodes(ast.ClassDef) if node.end_lineno - node.lineno >= 8]
    assert [node.name for node in large if not ast.get_docstring(node)] == []


def test_only_torch_compat_uses_private_names_of_torch():
    """Except for operators, such as ``aten._softmax``, which their own registries name."""
    ours = {"_asdict", "_replace", "_getframe", "_current_frames"}  # The standard library's.
    ours |= {"_initrequest", "_instance"}  # pytest's.
    ours |= {node.name for _, node in nodes(ast.FunctionDef, ast.ClassDef)}
    ours |= {node.attr for _, node in nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)}
    ours |= {node.id for _, node in nodes(ast.Name) if isinstance(node.ctx, ast.Store)}
    found = [
        (file, node.attr)
        for file, node in nodes(ast.Attribute)
        if is_private(node.attr) and node.attr not in ours
        if not ast.unparse(node.value).endswith("aten")
    ]
    found += [(file, node.attr) for file, node in nodes(ast.Attribute) if node.attr == "_C"]
    for file, node in nodes(ast.Import, ast.ImportFrom):
        for alias in node.names:
            path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            found += [(file, part) for part in path if path[0] == "torch" and is_private(part)]
    assert [(file, name) for file, name in found if not file.startswith("torch_compat/")] == []
