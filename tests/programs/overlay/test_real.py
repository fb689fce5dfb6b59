"""What does reach the real disk: logs, caches and the folders that the user names."""

import subprocess
from pathlib import Path

import pytest

from tests.programs.overlay.trees import Project, files_in, needs_linux, plain_environment

pytestmark = needs_linux


def test_logs_are_real_at_once(tmp_path):
    project = Project(tmp_path, {"old.log": "0", "config.json": "{}"})
    project.python("""
        print(1, end="", file=open("old.log", "a"))
        os.system("printf 2 >> old.log; printf 3 >> shell.log")
        Path("count").write_text("1")
        Path("count").write_text("2")
        Path("state.tmp").write_text("done")
        os.replace("state.tmp", "state")
        Path("pid").write_text("1")
        os.remove("pid")
        Path("config.tmp").write_text("changed")
        os.replace("config.tmp", "config.json")
        assert Path("config.json").read_text() == "changed"
        os.mkdir("new")
        Path("new/log").write_text("withheld")
    """)
    expected = {"config.json": "{}", "count": "2", "old.log": "012", "shell.log": "3"}
    expected["state"] = "done"
    for _ in ("before", "after"):
        assert {path.name: path.read_text() for path in project.root.iterdir()} == expected
        project.discard()


def test_what_only_looks_like_a_log_is_withheld(tmp_path):
    project = Project(tmp_path, dict.fromkeys(["binary", "text", "cut", "mapped", "moved"], "old"))
    project.python("""
        import mmap
        with open("binary", "ab") as file:
            file.write(b"!")
        Path("text").write_text("new")
        with open("cut", "a") as file:
            file.truncate(1)
            file.write("!")
        with open("mapped", "a+") as file:
            mmap.mmap(file.fileno(), 0)[:] = b"new"
        os.rename("moved", "moved.1")
        print("!", end="", file=open("moved.1", "a"))
        for name in ("probed", "probed by C"):
            open(name, "w").close()
        Path("probed").write_bytes(b"weights")
        os.system("printf weights > 'probed by C'")
        names = "binary", "text", "cut", "mapped", "moved.1", "probed", "probed by C"
        found = [Path(name).read_text() for name in names]
        assert found == ["old!", "new", "o!", "new", "old!", "weights", "weights"], found
    """)
    assert project.changed() == []


def test_redirected_output_is_real_and_never_truncated(tmp_path):
    project = Project(tmp_path, {"log": "0\n"})
    environment = project.overlay.environment(plain_environment())
    with (project.root / "log").open("a") as log:
        subprocess.run(["sh", "-c", "echo 1; echo 2 > /dev/stdout"], env=environment, stdout=log)
    assert (project.root / "log").read_text().split() == ["0", "1", "2"]


def test_text_files_that_belong_to_a_checkpoint_are_removed(tmp_path):
    project = Project(tmp_path, {"flat": None, "nested": None, "logs/old.txt": "old"})
    project.python(r"""
        os.makedirs("nested/step-3")
        for name in ("flat/model.bin", "nested/step-3/model.bin", "model.bin"):
            Path(name).write_bytes(b"\0")
        for name in ("flat/config.json", "nested/iteration", "logs/new.txt", "logs/old.txt", "pid"):
            Path(name).write_text("3")
        Path("latest").write_text("nested/step-3\n")
        print("step-3", file=open("nested/appended-pointer", "a"))
        print("saved step-3", file=open("nested/train.log", "a"))
    """)
    assert {"flat/config.json", "latest"} < set(project.discard())
    assert project.changed() == ["logs/new.txt", "nested/train.log", "pid"]


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        ("HF_HOME", "cache/hub"),
        ("HF_HOME", "cache/xet"),
        ("HF_HOME", "cache/modules"),
        ("HF_HUB_CACHE", "cache"),
        ("TORCH_HOME", "cache/hub/checkpoints"),
        ("TORCH_EXTENSIONS_DIR", "cache"),
        ("TRITON_CACHE_DIR", "cache"),
        ("XDG_CACHE_HOME", "cache/pytest-torchmem"),
        ("UNUSED", "any/cache/models--a--b/blobs"),
        ("UNUSED", "cache/.locks/datasets--a--b"),
    ],
)
def test_a_download_into_a_new_cache_is_real(tmp_path, variable, folder):
    project = Project(tmp_path, {})
    source = f"""
        os.makedirs({folder!r})
        os.chdir({folder!r})
        Path("partial").write_bytes(b"weights")
        os.rename("partial", "blob")
        os.symlink("blob", "link")
    """
    project.python(source, **{variable: project.root / "cache"})
    assert project.discard() == []
    assert files_in(project.root) == [f"{folder}/blob", f"{folder}/link"]


def test_a_cache_loses_only_what_it_must_replace(tmp_path):
    repository = "hf/hub/models--a"
    old = {f"{repository}/{name}": "old" for name in ("blobs/1", "blobs/2.incomplete", "refs/main")}
    project = Project(tmp_path, old | {"module.py": "", "hf/datasets/old.arrow": "old"})
    source = f"""
        sys.dont_write_bytecode, sys.pycache_prefix = False, None
        import module
        Path("hf/datasets/new.arrow").write_bytes(b"made up")
        Path("model.bin").write_bytes(b"made up")
        os.chdir({repository!r})
        os.remove("blobs/1")
        with open("blobs/2.incomplete", "ab") as file:
            file.write(b" and the rest")
        os.rename("blobs/2.incomplete", "blobs/2")
        Path("refs/main").write_text("new")
    """
    project.python(source, HF_HOME=project.root / "hf", TRITON_CACHE_DIR=project.root)
    _, bytecode, *others = project.changed()
    assert bytecode.startswith("__pycache__/module.")
    assert others == [
        f"{repository}/{one}" for one in ("blobs/2", "blobs/2.incomplete", "refs/main")
    ]
    assert (project.root / repository / "blobs/2").read_text() == "old and the rest"


def test_a_writable_folder_is_real_and_no_way_to_other_files(tmp_path):
    old = dict.fromkeys(["real/a", "real/b", "real/c", "real2/a", "kept", "linked"], "old")
    project = Project(tmp_path, old | {"real/link": Path("../kept")}, ["real", "not/yet"])
    project.shell("""
        printf new > real/a; rm real/b; mv real/c moved-out; rm -r real2
        printf new > real/link; ln linked real/hard; printf new > real/hard
        mkdir -p not/yet made; printf new > made/file; cp made/file $TMPDIR; mv made not/yet
        mv $TMPDIR/file kept real
    """)
    project.discard()
    found = {name: (project.root / name).read_text() for name in files_in(project.root)}
    assert found == {
        **dict.fromkeys(["kept", "linked", "real/c", "real/link", "real2/a"], "old"),
        **dict.fromkeys(["real/a", "real/file", "real/hard", "real/kept"], "new"),
        "not/yet/made/file": "new",
    }
