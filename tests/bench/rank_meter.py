"""What a rank in Python measures of one call, and how it tells the benchmark."""

import contextlib
import ctypes
import gc
import json
import mmap
import re
import resource
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def memory_status(field: str) -> int:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def return_free_memory() -> None:
    """Memory that the allocator has kept would hide a call's growth, and spare it page faults."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _wake_memory(size: int) -> None:
    """Collective. Touches and frees this much, so that the kernel has it at hand.

    The host of a virtual machine may take free pages back within seconds. Getting them again takes
    longer than a load, and would fall on whichever contender started after a pause.
    """
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):  # A kernel need not have huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, size, mmap.PAGESIZE):
            memory[offset] = 1
        dist.barrier()


def measure(
    call: Callable[[], T], meets_after: bool = True, new: int = 0
) -> tuple[T, dict[str, float]]:
    """Collective. The time runs from a barrier. Another keeps a quick rank from going on.

    `new` is about how many bytes the call will allocate, and is 0 on all ranks or on none.
    """
    gc.collect()
    if new:
        _wake_memory(new * 3 // 2)  # The peers need room for temporary tensors too.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory_status("VmRSS")
    dist.barrier()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    peak = memory_status("VmHWM")
    if meets_after:
        dist.barrier()
    return result, {"seconds": seconds, "before": before, "peak": peak, "faults": faults}


def crc_of(tensors: Iterable[torch.Tensor]) -> int:
    crc = 0
    for tensor in tensors:
        crc = zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy(), crc)
    return crc


def tell(who: str, figures: dict[str, float]) -> None:
    """One write, so that the ranks' lines cannot mix. runs.take_turns() reads them."""
    sys.stdout.write(json.dumps({"who": who, "rank": dist.get_rank(), **figures}) + "\n")
    sys.stdout.flush()
