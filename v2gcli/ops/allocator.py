"""Allocator settings for training on the CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_MALLOPT_VALUE = 2**31 - 1


def disable_malloc_trimming() -> None:
    """Make glibc reuse large freed blocks. Does nothing with another C library.

    By default glibc returns them to the kernel, so every training step incurs page faults on all its temporaries.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MALLOPT_VALUE)
    libc.mallopt(_M_TRIM_THRESHOLD, _MAX_MALLOPT_VALUE)
