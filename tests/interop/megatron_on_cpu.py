"""Lets Megatron Core run without a GPU. Import it before anything of Megatron's.

Only its calls to CUDA are changed. Megatron's models, optimizers, saver and loader are its own.
"""

import contextlib
import queue
from unittest import mock

import torch
from torch.distributed import DeviceMesh
from torch.overrides import TorchFunctionMode

# It is written for a PyTorch that still has TorchScript.
torch.jit.script = torch.compile = lambda function=None, **_: function or (lambda inner: inner)
torch.cuda.current_device = lambda: "cpu"
for name in ("synchronize", "empty_cache", "Event", "Stream", "current_stream", "default_stream"):
    setattr(torch.cuda, name, mock.MagicMock())
torch.cuda.stream = lambda _: contextlib.nullcontext()
_mesh_from_group = DeviceMesh.from_group
DeviceMesh.from_group = lambda group, device_type, **how: _mesh_from_group(group, "cpu", **how)

from megatron.core import tensor_parallel  # noqa: E402
from megatron.core.dist_checkpointing.strategies import filesystem_async  # noqa: E402
from megatron.core.transformer import multi_latent_attention  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402

tensor_parallel.get_cuda_rng_tracker = lambda: mock.Mock(fork=contextlib.nullcontext)
# Without Transformer Engine, it has no usable value for these names.
moe_utils.te_general_gemm = None
multi_latent_attention.TELinear = type("TELinear", (), {})
# For this queue, the saver would start a process that runs the whole script again.
filesystem_async._results_queue = queue.Queue()


class CpuAsGpu(TorchFunctionMode):
    """The optimizers and the saver name the device themselves."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        if function is torch.device and str(arguments[0]).startswith("cuda"):
            arguments = ["cpu"]
        if function is torch.Tensor.cuda:
            return arguments[0]
        if function is torch.Tensor.type and len(arguments) == 1:
            return function(*arguments).replace("torch.", "torch.cuda.")
        return function(*arguments, **options)
