"""Work on another thread is not seen, so it gets a note however it got there."""

import _thread
import asyncio
import queue
import threading
import time
from _thread import start_new_thread as spawn
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from anyio.from_thread import start_blocking_portal

from pytest_torchmem import measure, notes


async def allocate():
    torch.ones(8)


@contextmanager
def thread():
    def send():
        worker = threading.Thread(target=torch.ones, args=[8])
        worker.start()
        worker.join()

    yield send


@contextmanager
def older_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda: pool.submit(torch.ones, 8).result()


@contextmanager
def running_loop():
    loop, started = asyncio.new_event_loop(), threading.Event()
    worker = threading.Thread(target=loop.run_forever)
    worker.start()
    loop.call_soon_threadsafe(started.set)
    started.wait()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    worker.join()
    loop.close()


@contextmanager
def coroutine():
    with running_loop() as loop:
        yield lambda: asyncio.run_coroutine_threadsafe(allocate(), loop).result()


@contextmanager
def callback():
    with running_loop() as loop:
        yield lambda: loop.call_soon_threadsafe(torch.ones, 8)


@contextmanager
def portal():
    with start_blocking_portal() as opened:
        yield lambda: opened.call(allocate)


@contextmanager
def bare_thread():
    yield lambda: _thread.start_new_thread(int, ())


@contextmanager
def bare_thread_by_another_name():
    yield lambda: spawn(int, ())


@contextmanager
def waiting_worker():
    jobs = queue.Queue()
    worker = threading.Thread(target=list, args=[map(torch.ones, iter(jobs.get, None))])
    worker.start()
    while not jobs.not_empty._waiters:
        time.sleep(0.001)
    yield lambda: jobs.put(8)
    jobs.put(None)
    worker.join()


@pytest.mark.parametrize(
    "way",
    [
        *(thread, older_pool, coroutine, callback, portal),
        *(bare_thread, bare_thread_by_another_name, waiting_worker),
    ],
)
def test_work_that_is_sent_to_another_thread(way):
    with way() as send, measure() as step:
        send()
    assert step.notes == (notes.OTHER_THREADS,)


def test_a_queue_and_an_event_loop_on_this_thread_get_no_note():
    async def main():
        asyncio.get_running_loop().call_soon_threadsafe(int)
        queue.Queue().put(await allocate())

    with measure() as step:
        asyncio.run(main())
    assert (step.peak, step.notes) == (8 * 4, ())
