"""Per-rank files hold one tensor if its values are equal, however each rank stored them."""

import pytest
import torch

import shardwright as sw
from harness import assert_bit_equal


def among_other_values(tensor, seed):
    torch.manual_seed(seed)
    wide = torch.randn(tensor.shape[0], 2 * tensor.shape[1] - 1, dtype=tensor.dtype)
    wide[:, ::2] = tensor
    return wide[:, ::2]


LAYOUTS = {
    "transposed": lambda t, rank: t.t().contiguous().t() if rank else t,
    "with gaps": lambda t, rank: among_other_values(t, 0) if rank else t,
    "with other values in the gaps": among_other_values,
    "conjugated": lambda t, rank: t.conj().resolve_conj().conj() if rank else t,
    "negated": lambda t, rank: (-t)._neg_view() if rank else t,
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_values_count(tmp_path, layout, zipped):
    same = torch.randn(400, 400, dtype=torch.complex64)
    swapped = same.clone()
    swapped[[398, 399], 5] = same[[399, 398], 5]
    for rank in range(2):
        state = {"same": same, "swapped": swapped if rank else same}
        state = {name: LAYOUTS[layout](tensor, rank) for name, tensor in state.items()}
        state["row"] = same[0].expand(3, 400) if rank else same[0].repeat(3, 1)
        torch.save(state, tmp_path / f"rank_{rank}.pt", _use_new_zipfile_serialization=zipped)
    found = sw.read(tmp_path)
    assert_bit_equal(found["same"], same)
    assert_bit_equal(found["row"], same[0].repeat(3, 1))
    assert_bit_equal(found["swapped"][0], same)
    assert_bit_equal(found["swapped"][1], swapped)
