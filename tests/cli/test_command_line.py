"""What the command does before any program runs. None of this needs the CUDA build of torch."""

import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from pytest_torchmem.cli import fit as fit_command
from pytest_torchmem.cli import run as run_command
from pytest_torchmem.cli.main import main
from tests.support.programs import environment


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["torchmem", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def asked(monkeypatch):
    """What the commands would have run."""
    calls = []
    for module, name in ((run_command, "run_on_each"), (fit_command, "find_largest")):
        monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or 0)
    return calls


def test_pip_installs_the_command():
    (script,) = entry_points(group="console_scripts", name="torchmem")
    assert script.load() is main


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["fit", "-h"], ["gpus"]])
def test_it_answers_without_importing_torch_or_pytest(arguments):
    python = [sys.executable, "-X", "importtime", "-m", "pytest_torchmem"]
    done = subprocess.run([*python, *arguments], capture_output=True, text=True, env=environment())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "click" in imported) == (0, True)
    assert imported.isdisjoint({"torch", "pytest"})
    assert "rtx-4090" in done.stdout or "Commands:" in done.stdout


def test_gpus_lists_those_that_have_a_size(command):
    status, stdout, _ = command("gpus")
    rows = {line.split()[0]: line.split()[1:6] for line in stdout.splitlines()}
    assert status == 0
    assert rows["t4"] == [f"{15095 / 1024:.1f}", "GiB", f"{14995 / 1024:.1f}", "GiB", "7.5"]
    assert "cpu" not in rows


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run train.py", "name a GPU with --gpu"),
        ("run train.py --gpu t4", "name a GPU with --gpu"),
        ("run --gpu rtx-4091 train.py", "Did you mean 'rtx-4090'? `torchmem gpus` lists them."),
        ("run --gpu a100 train.py", "'a100-40gb' or 'a100-80gb'"),
        ("run --gpu cpu train.py", "has no size"),
        ("run --gpu 99xt4 train.py", "1 to 64"),
        ("run --gpu t4", "name the program"),
        ("run --gpu t4 trian.py", "there is no script named 'trian.py'"),
        ("run --gpu t4 python3 train.py", "leave out 'python3'"),
        ("run --gpu t4 torchrun train.py", "give --world-size N"),
        ("run --gpu t4 -m torch.distributed.run train.py", "give --world-size N"),
        ("run --gpu t4 sh train.sh", "'sh' is not a Python program"),
        ("run --gpu t4 --steps 0 train.py", "--steps takes a whole number"),
        ("run --gpu t4 --steps 2.5 train.py", "--steps takes a whole number"),
        ("run --gpu t4 --world-size 0 train.py", "--world-size"),
        ("run --gpu t4 --value-limit 8M train.py", "--value-limit: '8M' is not a number"),
        ("run --gpu t4 --report out.txt train.py", "names no format"),
        ("run --gpu t4 --report train.py/out.md train.py", "train.py is not a directory"),
        ("run --gpus t4 train.py", "--gpu"),
        ("run --gpu", "requires an argument"),
        ("fit --gpu t4 train.py 8", "none of the program's arguments holds {}"),
        ("fit --gpu t4 --gpu l4 train.py {}", "fit takes one --gpu"),
        ("fits", "No such command"),
    ],
)
def test_a_mistake_gets_one_line(command, line, message):
    status, stdout, stderr = command(*line.split())
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert stderr.startswith("torchmem: error: ")
    assert message in stderr


@pytest.mark.parametrize(
    ("line", "for_python"),
    [
        ("train.py --gpu 0 --steps 9 -h", "-- train.py --gpu 0 --steps 9 -h"),
        ("train.py -m resnet -- x", "-- train.py -m resnet -- x"),
        ("-- train.py --help", "-- train.py --help"),
        ("-m pkg.train --gpu 0 --help", "-m pkg.train --gpu 0 --help"),
        ("--steps=3 -mpkg -- x", "-m pkg -- x"),
    ],
)
def test_all_after_the_program_is_its_own(command, asked, line, for_python):
    assert command("run", "--gpu", "t4", *line.split())[0] == 0
    ((gpus, program, request, _),) = asked
    assert program.for_python() == for_python.split()
    assert ([one.gpu.name for one in gpus], request.steps) == (["t4"], 3)


def test_values_may_be_typed_loosely(command, asked):
    command("run", "--gpu", " RTX 4090", "--gpu=rtx-4090", "--steps", " All", "train.py")
    ((gpus, _, request, _),) = asked
    assert ([one.gpu.name for one in gpus], request.steps) == (["rtx-4090"], None)


def test_the_number_replaces_only_empty_braces(command, asked):
    command("fit", "--gpu", "t4", "train.py", "--batch={}", '{"lr": 1}', "{}x{}")
    assert asked[0][1].with_number(7).arguments == ("--batch=7", '{"lr": 1}', "7x7")


def test_a_fault_of_ours_is_no_verdict(command, monkeypatch):
    monkeypatch.setattr(run_command, "run_on_each", lambda *arguments: 1 / 0)
    status, _, stderr = command("run", "--gpu", "t4", "train.py")
    assert (status, "ZeroDivisionError" in stderr) == (2, True)
