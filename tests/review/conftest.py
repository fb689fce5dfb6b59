import pytest

from tests.support.repositories import Repo


@pytest.fixture
def repo(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    return Repo(tmp_path / "repo", monkeypatch, capsys)
