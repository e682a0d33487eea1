"""The Python package's side of device memory, as far as it goes without a GPU.

PyTorch's own CUDA code cannot run on the emulation. So a tensor subclass stands for a CUDA tensor
here, and tests/gpu/python_ranks.py is rehearsed on the CPU.
"""

import sys

import pytest

from programs import BUILD, ROOT, run, run_on_gloo
from torch_names import needs_pytorch

DRIVER = BUILD / "lib/emulation/libcuda.so.1"
SCRIPT = """
import ctypes, sys, torch, shardwright as sw
from types import SimpleNamespace as Record
driver = ctypes.CDLL(sys.argv[1])
ALLOCATION = 0  # Of the emulation's events.

class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu, is_cuda = False, True
    def data_ptr(self): return ADDRESSES[id(self)][0]
    def get_device(self): return ADDRESSES[id(self)][1]

def on_gpu(index, *shape):
    tensor = torch.empty(shape).as_subclass(OnGpu)
    context, address = ctypes.c_void_p(), ctypes.c_uint64()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), index)
    driver.cuCtxPushCurrent_v2(context)
    assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(tensor.nbytes)) == 0
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    ADDRESSES[id(tensor)] = address.value, index
    return tensor

ADDRESSES, saved = {}, torch.arange(12.0).view(3, 4)
sw.save({"w": saved}, "a")
"""
FULL_CACHE = """
freed = []
torch.cuda.is_initialized, torch.cuda.empty_cache = lambda: True, lambda: freed.append(True)
state = {"w": on_gpu(0, 3, 4)}
driver.shardwright_emulation_fail(ALLOCATION, 0)
sw.load(state, "a")
assert freed == [True]
"""
MIXED_SHARDS = """
from torch.distributed._shard.sharded_tensor import ShardedTensor
rows = [torch.zeros(1, 4), on_gpu(0, 1, 4), on_gpu(1, 1, 4)]
class Mixed(ShardedTensor):
    def __new__(cls): return torch.Tensor._make_wrapper_subclass(cls, (3, 4))
    def __init__(self): pass
    def metadata(self): return Record(size=(3, 4), tensor_properties=Record(dtype=torch.float32))
    def local_shards(self):
        return [Record(tensor=t, metadata=Record(shard_offsets=[i, 0])) for i, t in enumerate(rows)]
state = {"w": Mixed()}
sw.load(state, "a")
"""
SAVED_AGAIN = """
sw.async_save(state, "b").result()
assert torch.equal(sw.read("b")["w"], saved)
"""


@pytest.mark.skipif(not DRIVER.exists(), reason="the GPU emulation needs CUDA and NCCL")
@pytest.mark.parametrize("case", [FULL_CACHE, MIXED_SHARDS], ids=["full-cache", "mixed-shards"])
def test_on_the_emulation(case, tmp_path):
    run(sys.executable, "-c", SCRIPT + case + SAVED_AGAIN, DRIVER, cwd=tmp_path)


@needs_pytorch("2.6", "FSDP2 that computes on the CPU")
def test_the_gpu_suite_on_the_cpu(tmp_path):
    for ranks in (1, 2):
        done = run_on_gloo(ROOT / "tests/gpu/python_ranks.py", tmp_path, "cpu", ranks=ranks)
        assert done.stderr.count("OK (skipped=1)") == ranks
