"""The program and its children see their own changes, and the real disk sees none."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_torchmem import MeasurementError
from pytest_torchmem.programs.overlay import Overlay
from pytest_torchmem.programs.overlay.overlay import FLAGS, SOURCES
from tests.programs.overlay.trees import PRELUDE, Project, needs_linux, plain_environment

pytestmark = needs_linux

CC = shlex.split(os.environ.get("CC", "cc"))
OLD = {"out/step-1/model": "old", "out/step-1/more/x": "x", "last": Path("out/step-1/model")}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, OLD)
    yield project
    assert project.is_untouched()


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("echo new > last; cat out/step-1/model", "new"),
        ("rm -rf out; ls; mkdir out; ls out", "last"),
        ("rm -rf ./*; ls -A", ""),
        ("mv out in; cd in/step-1/more; cat ../model; basename $(dirname $(pwd -P))", "oldstep-1"),
        ("cd out/step-1; mv ../../out ../../in; echo new > model; cat ../../in/*/model", "new"),
        ("cp -a out copy; rm -r out; find copy -type f | wc -l", "2"),
        ("find . -name x -delete; find . -type f", "./out/step-1/model"),
        ("sed -i s/old/new/ out/step-1/model; cat last", "new"),
        ("ln -sfn out/step-1/more/x last; cat last", "x"),
        ("ln out/step-1/model hard; echo new > hard; cat last", "new"),
        ("chmod -R 700 out; touch -d @5 last; stat -Lc '%a %Y' last; stat -c %a out", "700 5 700"),
        ("truncate -s 1 last; cat last", "o"),
        ("tar cf all.tar out; rm -r out; tar xf all.tar; cat last", "old"),
        ("echo new | tee last > /dev/null; cat last", "new"),
        ("exec 3< last; echo new > /dev/fd/3; cat last", "new"),
        ("env -i /bin/rm last; ls", "out"),
        ("mkfifo pipe; echo through > pipe & cat pipe", "through"),
        ("mkdir bin; echo 'echo ran' > bin/go; chmod +x bin/go; PATH=bin:$PATH env go", "ran"),
    ],
)
def test_commands(project, script, printed):
    assert project.shell(script) == printed.split()


def test_python_and_libc(project):
    project.python("""
        import ctypes, fcntl, glob, mmap, pickle, socket, sqlite3, tempfile
        from multiprocessing import Manager
        libc = ctypes.CDLL(None)
        libc.fopen.restype = libc.freopen.restype = ctypes.c_void_p

        with open("last", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            mapped[:] = b"new"
            fcntl.flock(file, fcntl.LOCK_EX)
            assert subprocess.run(["flock", "-n", "last", "true"]).returncode == 1
        assert Path("last").read_text() == "new"

        with sqlite3.connect("out/runs.db") as database:
            database.executescript("pragma journal_mode=wal; create table t as select 7")
        assert sqlite3.connect("out/runs.db").execute("select * from t").fetchall() == [(7,)]

        with Manager() as manager:
            assert manager.list([1])[0] == 1
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind("out/socket"), server.listen(), client.connect("out/socket")
        socket.socket(socket.AF_UNIX).connect(server.getsockname())

        name = ctypes.create_string_buffer(b"out/tempXXXXXX")
        assert libc.mkstemp(name) > 0 and glob.glob(b"out/temp*") == [name.value]
        with tempfile.TemporaryFile(dir="out") as file:
            assert file.write(b"abc") == 3

        stream = ctypes.c_void_p(libc.fopen(b"/dev/null", b"w"))
        assert libc.freopen(b"out/step-1/more/x", b"w", stream)
        libc.fputs(b"stdio", stream), libc.fclose(stream)
        assert Path("out/step-1/more/x").read_text() == "stdio"

        sys.path.insert(0, os.path.abspath("out/step-1/more"))
        sys.dont_write_bytecode = True
        import importlib.util
        assert not importlib.util.find_spec("built")
        Path("out/step-1/more/built.py").write_bytes(b"value = 3")
        assert __import__("built").value == 3
        assert pickle.loads(pickle.dumps(open)) is open
    """)


def test_children_stay_under_it_whatever_their_environment(project):
    project.python("""
        subprocess.run(["/bin/rm", "last"], env={}, check=True)
        redirect = (os.POSIX_SPAWN_OPEN, 1, "out/step-1/model", os.O_WRONLY | os.O_TRUNC, 0)
        os.waitpid(os.posix_spawnp("echo", ["echo", "new"], {}, file_actions=[redirect]), 0)
        assert Path("out/step-1/model").read_text() == "new\\n"
        os.environ.clear()
        assert os.system("/bin/rm -r out") == 0
        assert os.listdir() == []
    """)


def test_processes_at_once_lose_no_write(project):
    script = "for i in 1 2 3 4; do (for j in $(seq 25); do : > out/step-1/more/$i-$j; done) & done"
    assert project.shell(f"{script}; wait; ls out/step-1/more | wc -l") == [str(4 * 25 + 1)]


def test_it_runs_and_loads_what_it_has_built(project):
    # The library is found only by the RUNPATH of dlopen's caller.
    lookup = 'void *dlopen(); int main(void) { return !dlopen("libseven.so", 2); }'
    project.shell(f"""
        mkdir lib; echo 'int seven(void) {{ return 7; }}' > seven.c; echo '{lookup}' > main.c
        {shlex.join(CC)} -shared -fPIC seven.c -o lib/libseven.so
        {shlex.join(CC)} -std=gnu11 main.c -ldl -Wl,--enable-new-dtags,-rpath,'$ORIGIN/lib' -o main
        ./main
    """)
    assert project.python("import ctypes; print(ctypes.CDLL('lib/libseven.so').seven())") == "7\n"


def test_discard_names_the_outermost_paths_and_leaves_nothing(project):
    project.shell("""
        echo > last; rm -r out/step-1/more; mkdir -p new/deep; echo > new/deep/x; chmod 500 new
        echo > gone; rm gone; echo > $TMPDIR/temporary
    """)
    assert project.discard() == ["new", "out/step-1/model", "out/step-1/more"]
    assert list(project.scratch.iterdir()) == []


def test_deleting_the_scratch_folder_does_not_end_the_protection(project):
    assert project.shell("rm -rf ../scratch; rm last; ls") == ["out"]


def test_a_preloaded_library_of_the_user_is_kept(project):
    assert "libm.so.6" in project.run("cat", "/proc/self/maps", LD_PRELOAD="libm.so.6")


def test_python_refuses_to_go_on_without_the_library():
    command = [sys.executable, "-c", PRELUDE]
    done = subprocess.run(command, env=plain_environment(), capture_output=True, text=True)
    assert "MeasurementError: The overlay that protects your files is not loaded" in done.stderr


def test_one_line_says_why_there_is_no_overlay(tmp_path, monkeypatch):
    with pytest.raises(MeasurementError, match="allows no space, colon"):
        Overlay(tmp_path / "a b")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(MeasurementError, match=r"^The overlay .* `no-such-cc` was not found.*$"):
        Overlay(tmp_path / "scratch")


def test_it_compiles_without_warnings():
    # Users' builds do not fail on a warning, as each version of libc's headers has its own.
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-Wno-nonnull-compare"]
    warnings += ["-Wno-unknown-warning-option", "-Wno-unused-command-line-argument"]
    command = [*CC, *FLAGS, *warnings, "-fsyntax-only", *SOURCES.glob("*.c")]
    assert subprocess.run(command, capture_output=True, text=True).stderr == ""
