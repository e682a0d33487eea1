"""State dicts of real PyTorch models, wrapped and named as training leaves them."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

from harness import assert_same_tensors, assert_slices, load_error, load_slices, load_tensors


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def partly(wrap):
    def wrap_first_layer(model):
        model[0] = wrap(model[0])
        return model

    return wrap_first_layer


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "parallel": nn.DataParallel,
    "twice parallel": lambda model: nn.DataParallel(nn.DataParallel(model)),
    "compiled parallel": lambda model: compiled(nn.DataParallel(model)),
    "parallel compiled": lambda model: nn.DataParallel(compiled(model)),
    "partly compiled": partly(compiled),
    "partly checkpointed": lambda model: nn.DataParallel(partly(checkpoint_wrapper)(model)),
}


@pytest.fixture
def save(tmp_path):
    def save(state, name="saved.pt"):
        torch.save(state, tmp_path / name)
        return tmp_path / name

    return save


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_model_and_a_bare_one_load_into_each_other(save, wrap):
    bare, wrapped = network().state_dict(), wrap(network()).state_dict()
    assert list(bare) != list(wrapped)
    for source, target in ((bare, wrapped), (wrapped, bare)):
        found = load_tensors(save(source), like=save(target, "like.pt"), module=True)
        assert_same_tensors(found, target)


@pytest.mark.parametrize("policy", [None, "unwrap"])
def test_an_averaged_model_loads_as_it_is(save, policy):
    averaged = AveragedModel(network())
    averaged.update_parameters(network())
    state = averaged.state_dict()
    (loaded,) = load_slices(save(state), like=save(state, "like.pt"), module=True, policy=policy)
    assert_same_tensors(loaded.tensors, state)
    assert loaded.report["through_wrappers"] == loaded.report["through_rules"] == {}


def test_parameters_beside_plain_tensors_reach_4_ranks_with_empty_shards(save):
    state = network().state_dict(keep_vars=True)
    assert {type(tensor) for tensor in state.values()} == {nn.Parameter, torch.Tensor}
    loaded = load_slices(save(state), ranks=4, module=True)
    assert [len(rank.tensors["0.bias"]) for rank in loaded] == [2, 2, 2, 0]
    assert_slices(loaded, state)


def test_empty_buffers_take_the_saved_shape(save):
    def coder(*shape):
        module = nn.Module()
        module.register_buffer("_offset", torch.arange(shape[0], dtype=torch.int32))
        module.register_buffer("_quantized_cdf", torch.randint(99, shape, dtype=torch.int32))
        return module

    trained = coder(192, 45)
    path = save(nn.DataParallel(trained).state_dict())
    found = load_tensors(path, like=save(coder(0).state_dict(), "like.pt"), module=True)
    assert_same_tensors(found, trained.state_dict())


def test_a_wrong_rename_names_both_sides_and_its_line(save, tmp_path):
    path = save(nn.ModuleDict({"conv": network()}).state_dict())
    policy = tmp_path / "remap.yaml"
    policy.write_text("rules:\n  - unwrap\n  - rename: {regex: 'conv\\.(0)', to: 'conv$1'}\n")
    message = load_error(path, like=path, policy=policy)
    for part in ("conv.0.weight", "conv0.weight", "remap.yaml:3"):
        assert part in message
