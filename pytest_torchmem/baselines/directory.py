"""Where the baseline directory is. pytest imports this in every run."""

import os
import re
from pathlib import Path

from pytest_torchmem.errors import SettingError

DEFAULT_DIRECTORY = "baselines"


def configured_directory(root: Path, setting: str | None) -> Path:
    """For a value of ``torchmem_baseline_dir``."""
    text = setting or DEFAULT_DIRECTORY
    # A directory that is misread has no baselines, and then every measurement passes as new.
    if re.search(r"""^\s*["']|\s[#;]""", text):
        raise SettingError(
            f"the quotes or the comment in {text!r} would be part of the directory's name. "
            "Write only the path."
        )
    # The ini file is shared between Windows and other systems.
    return typed_path(root, text.replace("\\", "/"))


def typed_path(base: Path, text: str) -> Path:
    return Path(os.path.normpath(base / os.path.expanduser(text.strip())))


def why_no_report_at(path: Path, directory: Path | None) -> str:
    """Empty if a report may be written there. Links may lead to a baseline under any name."""
    from pytest_torchmem.baselines.store import holds_baselines

    real = Path(os.path.realpath(path))
    pairs = [(path, directory), (real, Path(os.path.realpath(directory)))] if directory else []
    if any(one.suffix.lower() == ".json" and one.is_relative_to(top) for one, top in pairs):
        return (
            "is in the baseline directory, where it could replace a baseline or be taken for one."
        )
    if holds_baselines(path):
        # An earlier report may quote the words by which we know a baseline.
        with path.open("rb") as file:
            if not file.read(16).startswith((b"#", b"<!", b'{\n "torchmem_')):
                return "is a baseline file, which the report would replace."
    return ""
