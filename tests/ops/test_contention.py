import os
import sys
import threading
import time
from pathlib import Path

import pytest

from v2gcli.ops import contention

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the load is monitored only on Linux")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_idle_thread_pool_follows_the_load(monkeypatch):
    free_cores = [4.0]

    def poll_fake_cores(stop_event):
        while not stop_event.wait(0.005):
            yield free_cores[0]

    def count_new_threads():
        return len(set(Path("/proc/self/task").iterdir()) - initial_threads)

    monkeypatch.setattr(contention, "_poll_free_cores", poll_fake_cores)
    initial_threads = set(Path("/proc/self/task").iterdir())
    with contention.use_adaptive_wait_policy(4):
        for free_cores[0], idle_count in [(3.0, os.cpu_count() + 1), (3.9, 0), (1.0, os.cpu_count() + 1)]:
            wait_until(lambda idle_count=idle_count: count_new_threads() == 1 + idle_count)
    wait_until(lambda: count_new_threads() == 0)


def test_free_cores_count_idle_and_process_time_on_allowed_cores(monkeypatch, tmp_path):
    def advance_clock(_):
        clock["wall"], clock["process"] = clock["wall"] + 2, clock["process"] + 1
        ticks = int(clock["wall"] * os.sysconf("SC_CLK_TCK"))
        file.write_text(f"cpu 0 0 0 9 9\ncpu0 {ticks} 0 0 0 0\ncpu1 0 0 0 {ticks} 0\ncpu2 0 0 0 {ticks} 0\nctxt 5\n")

    clock, file, stop_event = {"wall": 0, "process": 0}, tmp_path / "stat", threading.Event()
    advance_clock(None)
    with monkeypatch.context() as patched:
        patched.setattr(contention, "_PROC_STAT_PATH", file)
        patched.setattr(os, "sched_getaffinity", lambda _: {0, 1})
        patched.setattr(time, "monotonic", lambda: clock["wall"])
        patched.setattr(time, "process_time", lambda: clock["process"])
        patched.setattr(stop_event, "wait", advance_clock)
        assert next(contention._poll_free_cores(stop_event)) == 1.5
