"""The libraries that write checkpoints, and what a large one costs."""

import os

import pytest

from tests.programs.overlay.trees import Project, needs_linux

pytestmark = needs_linux

MIB = 2**20


def disk_usage(folder):
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*"))


def test_checkpoints_read_back_but_take_no_room_and_are_never_real(tmp_path):
    pytest.importorskip("safetensors")
    old = [
        "path",
        "legacy",
        "object",
        "safetensors",
        "a.npy",
        "pickle",
        "copy",
        "cp",
        "dcp/.metadata",
    ]
    files = dict.fromkeys([*old, "appended", "models--a/old.lock"], "old")
    project = Project(tmp_path, files, writable=["real"])
    project.python(f"""
        import pickle, numpy, torch, torch.distributed.checkpoint as dcp
        from safetensors.torch import load_file, save_file
        state = {{"weight": torch.zeros({16 * MIB}, dtype=torch.uint8)}}
        state["weight"][[0, 70_001, -1]] = 7
        def check(loaded):
            assert torch.equal(loaded["weight"], state["weight"])

        for name in ("path", "models--a/new", "models--a/old.lock"):
            torch.save(state, name), check(torch.load(name))
        torch.save(state, "legacy", _use_new_zipfile_serialization=False)
        check(torch.load("legacy"))
        for name in ("object", "models--a/object"):
            with open(name, "wb") as file:
                torch.save(state, file)
            check(torch.load(name))
        for name in ("appended", "new-appended"):
            with os.fdopen(os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT), "ab") as file:
                torch.save(1, file)
            assert os.path.getsize(name) > 100
        for name in ("safetensors", "new.safetensors", "models--a/new.safetensors"):
            save_file(state, name), check(load_file(name))
        numpy.save("a.npy", state["weight"].numpy())
        check({{"weight": torch.from_numpy(numpy.load("a.npy"))}})
        with open("pickle", "wb") as file:
            pickle.dump(state, file)
        check(pickle.loads(Path("pickle").read_bytes()))
        shutil.copy2("path", "copied"), shutil.move("copied", "copy"), check(torch.load("copy"))
        os.system("cp path cp"), check(torch.load("cp"))
        dcp.save(state, checkpoint_id="dcp")
        loaded = {{"weight": torch.empty_like(state["weight"])}}
        dcp.load(loaded, checkpoint_id="dcp"), check(loaded)

        os.mkdir("real")
        torch.save(1, "real/torch"), save_file({{"one": torch.ones(1)}}, "real/safetensors")
    """)
    assert disk_usage(project.scratch) < 2 * MIB
    project.discard()
    assert project.changed() == ["real", "real/safetensors", "real/torch"]


def test_zeros_replace_what_a_file_held(tmp_path):
    Project(tmp_path, {}).python("""
        with open("file", "wb", buffering=0) as file:
            file.write(b"1" * 200_000), file.seek(5), file.write(bytes(100_000))
            assert file.tell() == 100_005
            os.pwrite(file.fileno(), bytes(2**17), 150_000)
        assert Path("file").read_bytes() == b"1" * 5 + bytes(100_000) + b"1" * 49_995 + bytes(2**17)
    """)


def test_a_large_old_file_is_copied_only_when_it_is_written_to(tmp_path):
    (tmp_path / "project").mkdir()
    large = tmp_path / "project/large"
    large.write_bytes(b"1" * MIB)
    os.truncate(large, 1024 * MIB)
    project = Project(tmp_path, {})
    project.python("""
        import mmap
        with open("large", "r+b") as file:
            mapped = mmap.mmap(file.fileno(), 0)
            mapped[:1] = b"2"
            assert (file.read(2), mapped[:2]) == (b"11", b"21")
        os.rename("large", "renamed"), os.rename("renamed", "large")
    """)
    assert disk_usage(project.scratch) < MIB
    project = Project(tmp_path / "again", {"large": large})
    project.python("""
        with open("large", "r+b") as file, open("large", "r+b") as second:
            file.seek(1), file.write(b"2"), file.flush()
            second.seek(2), second.write(b"3")
        assert open("large", "rb").read(4) == b"1231"
    """)
    assert disk_usage(project.scratch) < 2 * MIB
    with large.open("rb") as file:
        assert file.read(4) == b"1111"
