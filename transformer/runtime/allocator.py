"""Process-wide settings of the host memory allocator."""

import ctypes
import platform

import numpy as np

# Large enough for numpy to request huge pages, and small enough for malloc to use its heap instead of mmap.
HEAP_CHUNK_BYTES = 2**24
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


def configure_malloc() -> bool:
    """Stop glibc from returning freed tensors to the kernel, which would zero their pages again at every step.

    Returns False, and changes nothing, if the C library is not glibc.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**28)
    mallopt(_M_TOP_PAD, 2**26)  # with less, a thread's heap is unmapped whenever it is empty
    mallopt(_M_MMAP_THRESHOLD, 2**25)  # glibc's maximum
    return True


def request_huge_pages(byte_count: int) -> None:
    """Request huge pages for about the next `byte_count` bytes that this thread allocates, after `configure_malloc`.

    Huge pages reduce TLB misses when reading weights. On Linux, numpy calls madvise(MADV_HUGEPAGE) on a large array,
    and the advice outlives the array. The arrays are never written, so they use no physical memory.
    """
    [np.empty(HEAP_CHUNK_BYTES, np.uint8) for _ in range(byte_count // HEAP_CHUNK_BYTES)]
