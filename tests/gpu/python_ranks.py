"""The Python package on PyTorch's CUDA tensors. torchrun starts it on each rank.

Usage: python_ranks.py FOLDER cuda|cpu

It needs only PyTorch, so that it also runs from a bundle. With `cpu` it rehearses all but what only
a GPU has: there the tensors are on the host, and the process group is Gloo's.
"""

import io
import os
import sys
import unittest
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwright as sw

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ON_GPU = DEVICE == "cuda"
DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"""
needs_gpu = unittest.skipUnless(ON_GPU, "needs a GPU")


def noise(dtype, seed):
    """A matrix of 33 by 40 on the host, with every kind of bits that the dtype allows."""
    shape, generator = (33, 40 * dtype.itemsize), torch.Generator().manual_seed(seed)
    limit = 2 if dtype == torch.bool else 256
    return torch.randint(limit, shape, dtype=torch.uint8, generator=generator).view(dtype)


def bits(tensor):
    return tensor.detach().cpu().contiguous().view(torch.uint8)


def whole(tensor):
    return (
        (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().clone()
    )


def side_stream():
    return torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else nullcontext()


def keep_stream_busy():
    """Queues about half a second of work, so that what follows on the stream is still pending."""
    if ON_GPU:
        torch.cuda._sleep(10**9)


def network():
    return nn.Sequential(nn.Linear(24, 301), nn.LayerNorm(301), nn.ReLU(), nn.Linear(301, 5))


def sharded_state(seed, on_meta=False):
    torch.manual_seed(seed)
    with torch.device("meta" if on_meta else DEVICE):
        model = network()
    for module in (model[0], model):
        fully_shard(module, mesh=MESH)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def train(state, steps):
    for step in steps:
        inputs = torch.randn(8, 24, generator=torch.Generator().manual_seed(step * 100 + RANK))
        state["model"](inputs.to(DEVICE)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def snapshot(state):
    """Collective. The weights and the optimizer's state, whole and on the host."""
    found = {}
    for name, parameter in state["model"].named_parameters():
        found[name] = whole(parameter)
        for key, value in state["optimizer"].state[parameter].items():
            found[f"{name}.{key}"] = whole(value)
    return found


class OnRanks(unittest.TestCase):
    def setUp(self):
        self.path = FOLDER / f"{self._testMethodName}-{RANKS}"

    def assert_same(self, found, expected):
        self.assertEqual(found.keys(), expected.keys())
        for name, tensor in expected.items():
            self.assertEqual((found[name].dtype, found[name].shape), (tensor.dtype, tensor.shape))
            self.assertTrue(torch.equal(bits(found[name].flatten()), bits(tensor.flatten())), name)

    def test_every_dtype_in_every_layout(self):
        saved = {name: noise(getattr(torch, name), i) for i, name in enumerate(DTYPES.split())}
        sw.save({name: t.to(DEVICE) for name, t in saved.items()}, self.path)
        self.assert_same(sw.read(self.path), saved)
        # The views are compared through their bytes, since PyTorch cannot copy every dtype.
        room = {
            name: bits(t).new_zeros(44, 33 * t.itemsize, device=DEVICE) for name, t in saved.items()
        }
        views = {name: room[name].view(t.dtype)[2:42].t() for name, t in saved.items()}
        sw.load(views, self.path)
        for name, tensor in saved.items():
            expected = torch.zeros(44, 33, tensor.itemsize, dtype=torch.uint8)
            expected[2:42] = bits(tensor).view(33, 40, -1).transpose(0, 1)
            self.assertTrue(torch.equal(room[name].cpu(), expected.flatten(1)), name)
        sw.save(views, self.path.with_suffix(".again"))
        self.assert_same(sw.read(self.path.with_suffix(".again")), saved)

    def test_casts_have_pytorchs_bits(self):
        saved = torch.randn(500, 300, generator=torch.Generator().manual_seed(1))
        sw.save({"w": saved}, self.path)
        for dtype in (torch.bfloat16, torch.float16, torch.float64):
            state = {"w": torch.zeros(500, 300, dtype=dtype, device=DEVICE)}
            sw.load(state, self.path)
            self.assert_same(state, {"w": saved.to(dtype)})

    def test_work_that_is_pending_on_a_side_stream(self):
        weight = torch.zeros(1 << 20, device=DEVICE)
        weight.sum().item()
        with side_stream():
            keep_stream_busy()
            weight.fill_(1)
        sw.save({"w": weight}, self.path)
        self.assertTrue(sw.read(self.path)["w"].eq(1).all())
        with side_stream():
            keep_stream_busy()
            weight.fill_(2)
        sw.load({"w": weight}, self.path)
        with side_stream():  # Any stream sees the load at once.
            self.assertEqual(weight.sum().item(), 1 << 20)
        if ON_GPU:
            torch.cuda.synchronize()
        self.assertTrue(weight.eq(1).all())

    def test_a_model_on_meta_gets_memory_on_the_device(self):
        torch.manual_seed(0)
        saved = network()
        sw.save(saved, self.path)
        with torch.device("meta"):
            model = network()
        sw.load(model, self.path, device=DEVICE)
        self.assertEqual({parameter.device.type for parameter in model.parameters()}, {DEVICE})
        self.assert_same(model.state_dict(), saved.state_dict())

    def test_fsdp2_with_adamw_goes_on_as_if_never_stopped(self):
        state = sharded_state(seed=0)
        train(state, range(3))
        sw.save(state, self.path)
        train(state, range(3, 6))
        for on_meta in (False, True):
            resumed = sharded_state(seed=1, on_meta=on_meta)
            sw.load(resumed, self.path)
            train(resumed, range(3, 6))
            self.assert_same(snapshot(resumed), snapshot(state))

    def test_fsdp2_resumes_from_another_number_of_ranks(self):
        """The first launch saves, and the second loads."""
        state, expected = sharded_state(seed=RANKS), FOLDER / "expected.pt"
        is_first = not expected.exists()
        dist.barrier()
        if is_first:
            train(state, range(3))
            sw.save(state, FOLDER / "first")
            held = snapshot(state)
            if RANK == 0:
                torch.save(held, expected)
        else:
            sw.load(state, FOLDER / "first")
            self.assert_same(snapshot(state), torch.load(expected))
        train(state, range(3, 4))

    def test_an_asynchronous_save_keeps_its_step_while_training_goes_on(self):
        state = sharded_state(seed=0)
        train(state, range(2))
        expected = snapshot(state)
        pending = sw.async_save(state, self.path)
        train(state, range(2, 22))
        pending.result()
        resumed = sharded_state(seed=1)
        sw.load(resumed, self.path)
        self.assert_same(snapshot(resumed), expected)

    def test_pytorchs_own_collective_after_ours(self):
        saved = torch.arange(1 << 23, dtype=torch.float32)
        sw.save({"w": saved}, self.path)
        for _ in range(3):
            state = {"w": torch.zeros_like(saved, device=DEVICE)}
            report = sw.load(state, self.path, read="shared")
            dist.all_reduce(state["w"])
            self.assert_same(state, {"w": saved * RANKS})
            if RANKS > 1:
                self.assertEqual(report.transports, ["nccl" if ON_GPU else "tcp"], report.warnings)

    @needs_gpu
    @unittest.skipIf(RANKS > 1, "other ranks may need the GPU's memory")
    def test_a_cache_that_holds_all_device_memory(self):
        """It runs first, before the package has any memory there."""
        weight = torch.ones(1 << 20, device=DEVICE)
        held = []
        for size in (1 << 30, 1 << 25, 1 << 20):
            try:
                while True:
                    held.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
            except torch.OutOfMemoryError:
                continue
        held.clear()
        sw.save({"w": weight}, self.path)
        self.assertTrue(sw.read(self.path)["w"].eq(1).all())


if __name__ == "__main__":
    if ON_GPU:
        if torch.cuda.device_count() < RANKS:
            # NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
            os.environ["NCCL_HOSTID"] = f"rank-{RANK}"
        torch.cuda.set_device(RANK % torch.cuda.device_count())
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    MESH = init_device_mesh(DEVICE, (RANKS,))
    # After a failure on one rank, the others would wait for it in the next test.
    runner = unittest.TextTestRunner(report := io.StringIO(), failfast=True)
    outcome = unittest.main(argv=sys.argv[:1], exit=False, testRunner=runner).result
    os.write(2, report.getvalue().encode())  # At once, or the ranks' reports would be mixed.
    if not outcome.wasSuccessful():
        sys.exit(1)
    dist.destroy_process_group()
