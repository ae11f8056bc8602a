import sys
import threading

import pytest

from v2gcli.ops.cpu.launch import run_parallel_chunks


@pytest.mark.parametrize(("count", "chunks"), [(10, [(0, 3), (3, 6), (6, 10)]), (2, [(0, 1), (1, 2)]), (1, [(0, 1)])])
@pytest.mark.skipif(sys.platform != "linux", reason="only there is torch known to have GNU's OpenMP entry points")
def test_chunks_run_concurrently_and_return_in_order(three_threads, count, chunks):
    barrier = threading.Barrier(len(chunks), timeout=30)

    def process_chunk(start, stop):
        barrier.wait()
        return start, stop

    assert run_parallel_chunks(count, process_chunk) == chunks


def test_exception_propagates_and_thread_pool_stays_usable(three_threads):
    def process_chunk(start, stop):
        if stop == 9:
            raise KeyError("the last chunk")

    with pytest.raises(KeyError, match="the last chunk"):
        run_parallel_chunks(9, process_chunk)
    assert sum(run_parallel_chunks(9, lambda start, stop: stop - start)) == 9
