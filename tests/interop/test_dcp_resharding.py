"""What torch.distributed.checkpoint wrote on 4 ranks, loaded on other numbers of ranks."""

import ast
import shutil

import pytest

import write_dcp
from harness import assert_slices, load_error, load_slices

TENSORS = {f"model.{name}": tensor for name, tensor in write_dcp.make_tensors().items()}


@pytest.fixture
def saved(dcp_checkpoints):
    return dcp_checkpoints


@pytest.mark.parametrize("by", ["rows", "columns"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
@pytest.mark.parametrize("sharding", write_dcp.SHARDINGS)
def test_each_rank_gets_its_slices_and_the_plain_values(saved, sharding, ranks, by):
    loaded = load_slices(saved / sharding, ranks=ranks, by=by)
    assert_slices(loaded, TENSORS, by)
    for rank in loaded:
        values = {name: ast.literal_eval(text) for name, text in rank.values.items()}
        assert values == write_dcp.VALUES


@pytest.mark.parametrize("mesh", [(2, 2), (3, 2)], ids=str)
@pytest.mark.parametrize("sharding", ["rows", "blocks"])
def test_loads_onto_a_2d_mesh_in_little_memory(saved, sharding, mesh):
    loaded = load_slices(saved / sharding, ranks=mesh[0] * mesh[1], by=mesh, memory=1 << 20)
    assert_slices(loaded, TENSORS, mesh)


def test_a_file_that_one_rank_needs_is_cut_short_and_all_ranks_say_so(saved, tmp_path):
    damaged = shutil.copytree(saved / "rows", tmp_path / "damaged")
    file = damaged / "__3_0.distcp"
    file.write_bytes(file.read_bytes()[:-100_000])
    messages = load_error(damaged, ranks=3).split("load_slices: ")[1:]
    assert len(messages) == 3
    assert all(f"{file.name}: truncated" in message for message in messages)
