"""Follows the walk-throughs of docs/contributing.md on a copy of the package.

A ``diff`` block names a file, then has lines to find in it, and lines to add after them.
"""

import shutil

from tests.test_docs import BLOCK, FILE_NAME, ROOT


def apply(patch, root):
    header, *lines = patch.splitlines(keepends=True)
    path = root / header.removeprefix("--- ").strip()
    context = "".join(line[1:] for line in lines if line.startswith(" "))
    text = path.read_text(encoding="utf-8")
    assert text.count(context) == 1, f"{path.name} no longer has:\n{context}"
    path.write_text(text.replace(context, "".join(line[1:] for line in lines)), encoding="utf-8")


def test_each_example_fails_before_the_patches_and_passes_after(pytester):
    blocks = BLOCK.findall((ROOT / "docs/contributing.md").read_text(encoding="utf-8"))
    for language, body in blocks:
        if language == "python":
            (pytester.path / FILE_NAME.match(body)[1]).write_text(body, encoding="utf-8")
    pytester.runpytest().assert_outcomes(errors=1, failed=2)

    # The working directory comes first on the path of `python -m pytest`.
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "pytest_torchmem", pytester.path / "pytest_torchmem", ignore=ignore)
    for language, body in blocks:
        if language == "diff":
            apply(body, pytester.path)
    pytester.runpytest_subprocess("--torchmem-update").assert_outcomes(passed=3)
    baseline = pytester.path / "baselines/test_largest_tensor.json"
    assert '"largest_tensor": 4096' in baseline.read_text(encoding="utf-8")
