"""Runs git's plumbing commands, whose output does not depend on the user's configuration."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pytest_torchmem.git.errors import GitError
from pytest_torchmem.git.objects import ObjectReader

SHORT_ID = 7
_DEEPEN = "Run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`."


class Revision(NamedTuple):
    """A commit, with the name that the user gave it."""

    name: str
    commit: str

    def __str__(self) -> str:
        short = self.commit[:SHORT_ID]
        return short if self.commit.startswith(self.name) else f"{self.name} ({short})"


class Commit(NamedTuple):
    id: str
    date: str
    subject: str


class Repository:
    """Paths are from its top, with forward slashes."""

    def __init__(self, folder: Path) -> None:
        """Finds the one that holds the folder, which need not exist."""
        self.top = next(one for one in (folder, *folder.parents) if os.path.isdir(one))
        try:
            top = self._git("rev-parse", "--show-toplevel")
        except GitError as error:
            if "not a git repository" in str(error):
                raise GitError(f"{self.top} is not in a git repository.") from None
            raise
        self.top = Path(os.path.realpath(os.fsdecode(top.removesuffix(b"\n"))))

    @property
    def is_shallow(self) -> bool:
        return self._git("rev-parse", "--is-shallow-repository").strip() == b"true"

    def resolve(self, name: str) -> Revision:
        """``A...B`` is the commit at which the two parted, as for ``git checkout``."""
        name = name.strip() or name
        if commit := self._commit_named(name):
            return Revision(name, commit)
        first, dots, second = name.partition("...")
        if dots:
            return self.merge_base(self.resolve(first or "HEAD"), self.resolve(second or "HEAD"))
        if name.startswith(("HEAD", "@")) and not self._commit_named("HEAD"):
            raise GitError(f"{name!r} names nothing, since this branch has no commit yet.")
        if not name.strip() or name.startswith("-"):
            raise GitError(f"{name!r} is not a revision. Name a branch, a tag or a commit.")
        problem = f"git knows no commit named {name!r}."
        if self._commit_named(remote := f"origin/{name}"):
            raise GitError(f"{problem} Did you mean {remote!r}?")
        if self.is_shallow:
            raise GitError(f"{problem} This is a shallow clone, which may lack it. {_DEEPEN}")
        raise GitError(f"{problem} Is it mistyped, or not fetched yet?")

    def merge_base(self, first: Revision, second: Revision) -> Revision:
        names = f"{first.name} and {second.name}"
        if found := self._git("merge-base", first.commit, second.commit, may_fail=True):
            return Revision(f"the merge base of {names}", found.decode().strip())
        why = f" in this shallow clone. {_DEEPEN}" if self.is_shallow else "."
        raise GitError(f"{names} have no commit in common{why}")

    def parent_of(self, commit: str) -> str | None:
        return self._commit_named(f"{commit}^")

    def commits_changing(self, commit: str, paths: Sequence[str]) -> list[Commit]:
        """Newest first, along first parents: a merge is one change of the branch that it is on."""
        options = ("--first-parent", "--encoding=UTF-8", "--format=%H %cs %s")
        output = self._git("rev-list", *options, commit, "--", *(path or "." for path in paths))
        lines = output.decode(errors="replace").split("\n")
        found = (re.fullmatch(r"([0-9a-f]{40,}) (\S*) (.*)", line) for line in lines)
        return [Commit(*match.groups()) for match in found if match]

    def files_at(self, commit: str) -> list[str]:
        output = self._git("ls-tree", "-r", "-z", "--name-only", "--full-tree", commit)
        return list(map(os.fsdecode, output.split(b"\0")[:-1]))

    def stages_of(self, path: str) -> dict[int, bytes]:
        """While a merge has a conflict in the file: 1 is its base, 2 is ours and 3 is theirs."""
        stages = {}
        for row in self._git("ls-files", "--unmerged", "-z", "--", path).split(b"\0")[:-1]:
            _, blob, stage = row.partition(b"\t")[0].decode().split()
            stages[int(stage)] = self._git("cat-file", "blob", blob)
        return stages

    @contextmanager
    def objects(self) -> Iterator[ObjectReader]:
        with self._start("cat-file", "--batch", stderr=subprocess.DEVNULL) as process:
            assert process.stdin is not None
            assert process.stdout is not None
            yield ObjectReader(process.stdin, process.stdout)

    def _commit_named(self, name: str) -> str | None:
        # git would take it for an option.
        if name.startswith("-") or "\0" in name:
            return None
        # In two steps, since the suffix would become a part of a search such as ":/fix".
        for suffix in ("", "^{commit}"):
            found = self._git("rev-parse", "--verify", "--quiet", name + suffix, may_fail=True)
            if not re.fullmatch(rb"[0-9a-f]+\s*", found):
                return None
            name = found.decode().strip()
        return name

    def _git(self, *arguments: str, may_fail: bool = False) -> bytes:
        with self._start(*arguments, stderr=subprocess.PIPE) as process:
            output, errors = process.communicate()
        if process.returncode and not may_fail:
            said = " ".join(errors.decode(errors="replace").split()).removeprefix("fatal: ")
            raise GitError(f"git {arguments[0]} failed in {self.top}: {said}")
        return b"" if process.returncode else output

    def _start(self, *arguments: str, stderr: int) -> "subprocess.Popen[bytes]":
        try:
            return subprocess.Popen(
                ["git", "--literal-pathspecs", *arguments],
                cwd=self.top,
                env=_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
            )
        except FileNotFoundError:
            raise GitError("git is needed, and is not on PATH.") from None
        except OSError as error:
            raise GitError(f"cannot run git: {error.strerror}.") from None


def _environment() -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if not re.fullmatch(r"GIT_\w+_PATHSPECS", k)}
    if "GIT_WORK_TREE" in kept:
        kept |= {k: os.path.abspath(kept[k]) for k in ("GIT_DIR", "GIT_WORK_TREE") if k in kept}
    else:
        # A hook has it set, and git would then take any folder that we run it in for the top.
        kept.pop("GIT_DIR", None)
    return kept | {"LC_ALL": "C", "LANGUAGE": "C", "GIT_OPTIONAL_LOCKS": "0"}
