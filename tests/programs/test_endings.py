"""How a program is stopped or ends by itself, and that nothing of it is left."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.support.programs import COMMAND, environment, run_script, torchmem, write_script
from tests.support.sizes import GiB

pytestmark = pytest.mark.cuda(virtual=True)

ON_GPU = "import os, sys, torch\nweight = torch.ones(2**20, device='cuda', requires_grad=True)\n"
# These never import torch, which keeps their tests quick.
WITH_CHILDREN = """
import os, subprocess, sys, time
daemon = "sleep 1000 >/dev/null 2>&1 & echo $!"
orphan = subprocess.check_output(daemon, shell=True, start_new_session=True, env={}, text=True)
child = subprocess.Popen(["sleep", "1000"])
print(os.getpid(), child.pid, orphan.strip(), flush=True)
"""


def assert_gone(pids):
    processes = [psutil.Process(int(pid)) for pid in pids if psutil.pid_exists(int(pid))]
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert [one for one in alive if one.status() != psutil.STATUS_ZOMBIE] == []


def test_the_program_sees_what_python_would_give_it(tmp_path):
    (tmp_path / "package").mkdir()
    shown = "print(__name__, sys.argv[1:], sys.path[0], repr(input()), end='')"
    write_script(tmp_path, ON_GPU + shown, "package/train.py")
    arguments = ("--gpu", "t4", "-m", "package.train", "--gpu", "a b")
    ran = torchmem(tmp_path, "run", *arguments, stdin="typed\n")
    assert (ran.status, ran.stdout) == (0, f"__main__ ['--gpu', 'a b'] {tmp_path} 'typed'")
    assert "It ran to its end." in ran.stderr


def test_it_is_stopped_once_each_optimizer_has_made_its_steps(tmp_path):
    source = """
critic, generator = torch.optim.SGD([weight]), torch.optim.Adam([weight])
loader = torch.utils.data.DataLoader(range(99), num_workers=1, collate_fn=lambda _: os.getpid())
try:
    for worker in loader:
        print(worker)
        for _ in range(5):
            critic.step()
        generator.step()
except BaseException:
    print("caught")
finally:
    print("saving")
"""
    ran = run_script(tmp_path, ON_GPU + source, options=["--steps", 2])
    assert (ran.status, len(ran.stdout.split()), ran.verdict["steps"]) == (0, 2, 2)
    assert "stopped after 2 optimizer steps: whatever comes later was not seen" in ran.stderr
    assert_gone(ran.stdout.split())


def test_an_optimizer_that_steps_inside_backward_is_stopped_after_it(tmp_path):
    source = """
weights = [weight, torch.ones_like(weight, requires_grad=True)]
for one in weights:
    one.register_post_accumulate_grad_hook(lambda _, own=torch.optim.SGD([one]): own.step())
while True:
    print("forward")
    (weights[0] * weights[1]).sum().backward()
"""
    ran = run_script(tmp_path, ON_GPU + source)
    assert (ran.status, ran.stdout) == (0, "forward\n" * 3)


def test_an_optimizer_that_is_none_of_torchs_counts(tmp_path):
    source = """
class Mine:
    def zero_grad(self): weight.grad = None
    def step(self): weight.data.mul_(0.5)
while True:
    print("step")
    Mine().step()
"""
    ran = run_script(tmp_path, ON_GPU + source)
    assert (ran.status, ran.stdout) == (0, "step\n" * 3)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_that_does_the_work_is_judged(tmp_path, method):
    source = f"""
import multiprocessing, torch
def work():
    torch.empty(30 * 2**28, device="cuda")
if __name__ == "__main__":
    multiprocessing.get_context("{method}").Process(target=work).start()
"""
    ran = run_script(tmp_path, source)
    assert (ran.status, ran.verdict["needed"]) == (1, 30 * GiB)


def test_the_programs_exception_is_its_own_even_after_it_has_run_out(tmp_path):
    source = "torch.empty(2**34, device='cuda')\nraise torch.OutOfMemoryError('by hand')"
    ran = run_script(tmp_path, ON_GPU + source)
    assert (ran.status, ran.verdict["fits"], ran.report["passed"]) == (2, None, False)
    assert ran.stderr.count('  File "') == ran.stderr.count('train.py", line 4, in <module>') == 1
    assert "no verdict: train.py failed with exit status 1." in ran.stderr
    assert "before that, it ran out" in ran.stderr


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("sys.exit(1)", "failed with exit status 1"),
        ("os._exit(7)", "failed with exit status 7"),
        ("os.kill(os.getpid(), 9)", "was killed by signal 9"),
        ("raise KeyboardInterrupt", "was interrupted"),
        ("pass", "put nothing on the GPU"),
    ],
)
def test_no_other_ending_is_taken_for_a_verdict(tmp_path, ending, message):
    ran = run_script(tmp_path, WITH_CHILDREN + ending)
    assert ran.status == 2
    assert f"torchmem: no verdict: train.py {message}" in ran.stderr
    assert_gone(ran.stdout.split())


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.killpg, signal.SIGINT),  # As a terminal does.
        (os.kill, signal.SIGINT),
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
    ],
)
def test_a_signal_reaches_the_program_once_and_leaves_nothing(tmp_path, send, number):
    waits = "try:\n    print('ready', flush=True); time.sleep(1000)\n"
    waits += "finally:\n    time.sleep(0.5); print('cleaned up')"
    write_script(tmp_path, WITH_CHILDREN + waits)
    (temporary := tmp_path / "t").mkdir()
    command = subprocess.Popen(
        [*COMMAND, "run", "--gpu", "t4", "--gpu", "l4", "train.py"],
        cwd=tmp_path,
        env=environment(TMPDIR=str(temporary)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    pids, _ = command.stdout.readline().split(), command.stdout.readline()
    send(command.pid, number)
    stdout, stderr = command.communicate(timeout=60)
    assert_gone(pids)
    assert list(temporary.iterdir()) == []
    if number != signal.SIGKILL:
        assert (command.returncode, stderr.count("train.py was interrupted")) == (2, 1)
    if number == signal.SIGINT:
        assert (stdout, stderr.count("KeyboardInterrupt")) == ("cleaned up\n", 1)
