"""An OpenMP wait policy that adapts to CPU contention.

Between operators, OpenMP threads spin for milliseconds. On an idle machine that saves a wake-up per operator. On a busy
one, each operator waits for a thread that a spinning one keeps off its core. OMP_WAIT_POLICY is read only once, when
torch loads, which a Python caller may already have done. But GNU OpenMP also stops spinning while it has more threads
than cores (see GOMP_SPINCOUNT in its manual), so an extra pool of idle threads switches the policy at run time. Work is
partitioned identically either way, so results do not depend on the load.
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

OpenMpCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_PROC_STAT_PATH = Path("/proc/stat")
_POLL_SECONDS = 0.25
_BUSY_CORE_TOLERANCE = 0.3


@functools.cache
def load_openmp_runtime() -> ctypes.CDLL | None:
    """Return the OpenMP library that torch links, or None if it lacks GNU's entry points, as on Windows."""
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel_start") else None


@contextmanager
def use_adaptive_wait_policy(threads: int) -> Iterator[None]:
    """Within this block, torch's threads sleep between operators whenever fewer than `threads` cores are free."""
    if threads == 1 or load_openmp_runtime() is None or not _PROC_STAT_PATH.exists():
        yield
        return
    stop_event = threading.Event()
    monitor = threading.Thread(target=_monitor_cpu_load, args=(threads, stop_event), daemon=True)
    monitor.start()
    try:
        yield
    finally:
        stop_event.set()
        monitor.join()


def _monitor_cpu_load(threads: int, stop_event: threading.Event) -> None:
    with ExitStack() as idle_pool:
        spinning = True
        for free_cores in _poll_free_cores(stop_event):
            has_enough_cores = free_cores >= threads - _BUSY_CORE_TOLERANCE
            if spinning and not has_enough_cores:
                idle_pool.enter_context(_hold_idle_thread_pool())
            elif has_enough_cores:
                idle_pool.close()
            spinning = has_enough_cores


def _poll_free_cores(stop_event: threading.Event) -> Iterator[float]:
    """Yield, for each polling interval until `stop_event`, the number of allowed cores not used by other processes."""
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}

    def read_clocks() -> tuple[float, float]:
        """Return the wall time, and the seconds that the cores spent idle, in iowait or in this process."""
        rows = [row for row in map(str.split, _PROC_STAT_PATH.read_text().splitlines()) if row[0] in cores]
        idle = sum(int(row[4]) + int(row[5]) for row in rows) / os.sysconf("SC_CLK_TCK")
        return time.monotonic(), idle + time.process_time()

    previous_time, previous_available = read_clocks()
    while not stop_event.wait(_POLL_SECONDS):
        now, available = read_clocks()
        yield (available - previous_available) / (now - previous_time)
        previous_time, previous_available = now, available


@contextmanager
def _hold_idle_thread_pool() -> Iterator[None]:
    """Keep more OpenMP threads alive than there are cores. A pool lives as long as the thread that started it."""
    released, runtime, no_op = threading.Event(), load_openmp_runtime(), OpenMpCallback(lambda _: None)
    assert runtime is not None

    def hold_pool() -> None:
        runtime.GOMP_parallel_start(no_op, None, (os.cpu_count() or 1) + 1)
        runtime.GOMP_parallel_end()
        released.wait()

    pool_owner = threading.Thread(target=hold_pool, daemon=True)
    pool_owner.start()
    try:
        yield
    finally:
        released.set()
        pool_owner.join()
