import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

# Prints the VmFlags of the mapping that contains a weight-sized tensor allocated after request_huge_pages.
PRINT_VM_FLAGS_SCRIPT = """
import re, sys, torch
from transformer.runtime.allocator import configure_malloc
from transformer.runtime.allocator import request_huge_pages
configure_malloc()
request_huge_pages(int(sys.argv[1]))
weights = torch.empty(2**23, dtype=torch.uint8)
for start, end, flags in re.findall(r"^(\\w+)-(\\w+) .*?VmFlags:(.*?)$", open("/proc/self/smaps").read(), re.M | re.S):
    if int(start, 16) <= weights.data_ptr() + 2**22 < int(end, 16):
        print(flags)
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="requires glibc and Linux transparent huge pages",
)
@pytest.mark.parametrize(
    ("byte_count", "numpy_madvise", "expect_huge_pages"), [(2**25, "1", True), (2**25, "0", False), (0, "1", False)]
)
def test_huge_page_advice_applies_to_subsequent_allocations(byte_count, numpy_madvise, expect_huge_pages):
    command = [sys.executable, "-c", PRINT_VM_FLAGS_SCRIPT, str(byte_count)]
    environment = os.environ | {"NUMPY_MADVISE_HUGEPAGE": numpy_madvise}
    flags = subprocess.check_output(command, env=environment, text=True).split()
    assert "wr" in flags and ("hg" in flags) == expect_huge_pages
