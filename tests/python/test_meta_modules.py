"""A module that is loaded on the meta device works as if built on the CPU, or is refused."""

import accelerate
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import shardwright as sw
from harness import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")

BUILDERS = {
    "LSTM": lambda: nn.LSTM(3, 3),
    "GRU": lambda: nn.GRU(3, 3),
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    "pruned": lambda: prune.identity(nn.Linear(3, 3), "weight"),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_modules_that_refer_to_their_own_parameters(tmp_path, build):
    sw.save(source := build(), tmp_path / "a")
    sw.save({"other": torch.ones(1)}, tmp_path / "other")
    with torch.device("meta"):
        target = build()
    with pytest.raises(sw.MismatchError):
        sw.load(target, tmp_path / "other")
    assert all(parameter.is_meta for parameter in target.parameters())
    sw.load(target, tmp_path / "a")
    assert torch.equal(target(torch.ones(2, 3))[0], source(torch.ones(2, 3))[0])


def test_a_parameter_that_a_graph_holds_is_named(tmp_path):
    sw.save(nn.Linear(3, 3), tmp_path / "a")
    target = nn.Linear(3, 3, device="meta")
    graph = target.bias * target.bias
    with pytest.raises(sw.UsageError, match=r"'bias' .* to_empty"):
        sw.load(target, tmp_path / "a")
    assert graph.is_meta
    assert target.weight.is_meta


def test_gradient_hooks_go_on_firing(tmp_path):
    sw.save(nn.Linear(3, 3), tmp_path / "a")
    target, seen = nn.Linear(3, 3, device="meta"), []
    target.weight.register_post_accumulate_grad_hook(seen.append)
    handle = target.bias.register_hook(lambda gradient: gradient * 5)
    sw.load(target, tmp_path / "a")
    target(torch.ones(3)).sum().backward()
    handle.remove()
    target(torch.ones(3)).sum().backward()
    assert (len(seen), target.bias.grad.tolist()) == (2, [6] * 3)


@pytest.mark.parametrize("hold", [lambda t: t, lambda t: [t], lambda t: {"causal": t}])
def test_an_attribute_is_not_left_without_data(tmp_path, hold):
    sw.save(source := nn.Sequential(nn.Linear(3, 3)), tmp_path / "a")
    with torch.device("meta"):
        target = nn.Sequential(nn.Linear(3, 3))
        target[0].mask = hold(torch.ones(3))
    with pytest.raises(sw.MismatchError, match=r"without data: '0\.mask'"):
        sw.load(target, tmp_path / "a")
    target.register_load_state_dict_post_hook(lambda m, _: setattr(m[0], "mask", torch.ones(3)))
    sw.load(target, tmp_path / "a")
    assert_same_tensors(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_an_offloaded_model_is_refused(tmp_path, is_on_disk):
    sw.save(nn.Sequential(nn.Linear(3, 3)), tmp_path / "a")
    target = nn.Sequential(nn.Linear(3, 3))
    if is_on_disk:
        accelerate.disk_offload(target, tmp_path / "offloaded", "cpu")
    else:
        accelerate.cpu_offload(target, "cpu")
    with pytest.raises(sw.UsageError, match="offloaded by Accelerate"):
        sw.load(target, tmp_path / "a")
    accelerate.hooks.remove_hook_from_submodules(target)
    sw.load(target, tmp_path / "a")
    assert_same_tensors(target.state_dict(), sw.read(tmp_path / "a"))
