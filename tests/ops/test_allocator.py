import platform
import subprocess
import sys

import pytest

PAGE_FAULT_SCRIPT = """
import resource
from v2gcli.ops.allocator import disable_malloc_trimming

def count_page_faults():
    bytearray(2**26)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(2**26)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

default = count_page_faults()
disable_malloc_trimming()
print(default, count_page_faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_freed_memory_is_reused_without_page_faults():
    output = subprocess.run([sys.executable, "-c", PAGE_FAULT_SCRIPT], capture_output=True, check=True).stdout
    default, untrimmed = map(int, output.split())
    assert untrimmed * 10 < default
