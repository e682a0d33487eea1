"""Averages of checkpoints, against PyTorch's arithmetic in float64 and against exact fractions."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import shardwright as sw
from harness import assert_bit_equal, assert_same_tensors, refusal, shardwright, shardwright_json
from quantized_files import write_blocks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weights_of_a_step():
    return {
        "large": torch.randn(1100, 1003).bfloat16(),
        "half": torch.randn(5, 7, 3).half(),
        "single": torch.randn(1500),
        "scalar": torch.randn(()),
        "empty": torch.zeros(0, 3),
        "complex": torch.randn(9, dtype=torch.complex64),
    }


def mean_of(states, weights=None, dtype=None):
    """The weights must be small integers, so that the products and their sum are exact."""
    weights = weights or [1] * len(states)
    means = {}
    for name, like in states[0].items():
        wide = torch.complex128 if like.is_complex() else torch.float64
        terms = (w * state[name].to(wide) for w, state in zip(weights, states, strict=True))
        total = sum(terms, -0.0)
        parts = torch.view_as_real(total) if like.is_complex() else total
        parts /= sum(weights)
        means[name] = total.to(dtype or like.dtype)
    return means


def saved(tmp_path, states):
    paths = [tmp_path / f"{n}.pt" for n in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        torch.save(state, path)
    return paths


@pytest.mark.parametrize(
    ("ranks", "more"),
    [(None, ["--threads", 3]), (3, ["--memory", "1MiB"]), (2, ["--read", "shared"])],
    ids=str,
)
def test_any_formats_and_shardings_on_any_ranks(tmp_path, ranks, more):
    states = [weights_of_a_step() for _ in range(4)]
    paths = [tmp_path / name for name in ("a.pt", "b.safetensors", "dcp", "native")]
    torch.save({f"module.{name}": tensor for name, tensor in states[0].items()}, paths[0])
    save_file(states[1], paths[1])
    dcp.save(states[2], checkpoint_id=paths[2])
    shardwright("convert", *saved(tmp_path, states[3:]), paths[3], "--shards", 5)
    weights = [1, 5, -2, 3]
    out = tmp_path / "out.pt"
    shardwright("average", out, *paths, "--weights", *weights, *more, ranks=ranks)
    assert_same_tensors(torch.load(out), mean_of(states, weights))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("count", [3, 7, 8])
def test_means_of_any_bits_down_to_subnormals(tmp_path, dtype, count):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    every = every[every.isfinite()].sort().values
    # Neighbours, so that the sums are exact and many means are ties.
    states = [{"w": every.roll(n * n)[64:].clone()} for n in range(count)]
    sw.average(saved(tmp_path, states), tmp_path / "out.pt")
    assert_same_tensors(torch.load(tmp_path / "out.pt"), mean_of(states))


def test_the_mean_is_rounded_once(tmp_path):
    """This mean is just above a tie of bfloat16, and as a float32 it would be that tie."""
    paths = saved(tmp_path, [{"w": torch.tensor([x])} for x in (2 + 2**-7, 2**-30)])
    sw.average(paths, tmp_path / "out.pt", dtype=torch.bfloat16)
    assert torch.load(tmp_path / "out.pt")["w"].item() == 1 + 2**-7


def test_dtypes_may_differ_and_doubles_are_summed_wider_still(tmp_path):
    doubles = [1e308, 1.5e308, 1e308]
    states = [
        {"w": torch.randn(50).to(dtype), "d": torch.tensor([d, -0.0], dtype=torch.float64)}
        for dtype, d in zip([torch.float16, torch.bfloat16, torch.float16], doubles, strict=True)
    ]
    sw.average(saved(tmp_path, states), tmp_path / "out.pt")
    found = torch.load(tmp_path / "out.pt")
    assert_bit_equal(found["w"], mean_of(states, dtype=torch.float32)["w"])
    exact = float(sum(map(Fraction, doubles)) / 3)
    assert_bit_equal(found["d"], torch.tensor([exact, -0.0], dtype=torch.float64))


def test_many_checkpoints_fit_in_little_memory_and_a_weight_of_zero_counts_for_nothing(tmp_path):
    states = [{"w": torch.randn(300, 40).bfloat16()} for _ in range(150)]
    paths = saved(tmp_path, [{"w": states[0]["w"] * torch.nan}, *states])
    sw.average(paths, tmp_path / "out.pt", weights=[0] + [1] * 150, memory=1 << 20)
    assert_same_tensors(torch.load(tmp_path / "out.pt"), mean_of(states))


def test_the_last_steps_of_a_run_give_a_state_that_resumes(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    state, seen = {"model": model, "optimizer": optimizer}, []
    run = sw.Checkpointer(tmp_path / "run", keep=9)
    for step in 5, 9, 10, 100:
        model(torch.randn(8, 4)).square().sum().backward()
        optimizer.step()
        run.save(step, state | {"step": step, "rng": torch.get_rng_state()})
        seen.append({k: t.clone() for k, t in model.state_dict().items() if t.ndim > 0})
    moment = optimizer.state[model[0].weight]["exp_avg"].clone()
    out = tmp_path / "out"
    arguments = "average", out, tmp_path / "run", "--last"
    assert "has 4 finished steps" in refusal(*arguments, 5)
    report = shardwright_json(*arguments, 3, "--weights", 1, 2, 4)
    assert "not averaged" in report["warnings"][0]
    state |= {"optimizer": (optimizer := torch.optim.Adam(model.parameters())), "step": 0}
    sw.load(state, out)
    expected = mean_of(seen[1:], [1, 2, 4]) | {"1.num_batches_tracked": torch.tensor(4)}
    assert_same_tensors(model.state_dict(), expected)
    assert state["step"] == 100
    assert_bit_equal(optimizer.state[model[0].weight]["exp_avg"], moment)


def test_another_tools_steps_count_once_and_the_unfinished_are_named(tmp_path):
    (lightning := tmp_path / "lightning").mkdir()
    for name, step in {"step=1": 1, "step=2": 2, "step=6": 6, "last": 6}.items():
        state = {"pytorch-lightning_version": "2", "global_step": step}
        state |= {"state_dict": {"w": torch.tensor([float(step)])}}
        torch.save(state, lightning / f"{name}.ckpt")
    report = sw.average(lightning, tmp_path / "out.pt", last=2, policy={"select": "state_dict"})
    assert report.averaged == [str(lightning / f"step={step}.ckpt") for step in (2, 6)]
    assert torch.load(tmp_path / "out.pt")["w"].item() == 4
    (lightning / "last.ckpt").rename(lightning / "best.ckpt")
    assert "the same step" in refusal("average", tmp_path / "again.pt", lightning, "--last", 2)
    for step in 3, 6, 12:
        (folder := tmp_path / f"trainer/checkpoint-{step}").mkdir(parents=True)
        save_file({"w": torch.tensor([float(step)])}, folder / "model.safetensors")
        torch.save({}, folder / "training_args.bin")
        if step != 6:
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    report = sw.average(folder.parent, tmp_path / "t.pt", last=2, policy={"select": "."})
    assert report.warnings == ['"checkpoint-6" is unfinished, and is left out']
    assert torch.load(tmp_path / "t.pt")["w"].item() == 7.5


def test_megatrons_iterations_count_up_to_the_trackers(tmp_path):
    for step in 1, 2, 4, 8:
        dcp.save({"w": torch.tensor([float(step)])}, checkpoint_id=tmp_path / f"run/iter_{step:07}")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("4\n")
    sw.average(tmp_path / "run", tmp_path / "out.pt", last=2)
    assert torch.load(tmp_path / "out.pt")["w"].item() == 3


def test_what_only_looks_averaged_is_refused_or_named(tmp_path):
    states = [{"m.lora_A.weight": torch.ones(2), "array": np.full(2, x)} for x in (1.0, 1.0, 3.0)]
    paths = saved(tmp_path, states)
    assert "averaged apart" in sw.average(paths[:2], tmp_path / "out.pt").warnings[0]
    assert "pickled NumPy array" in refusal("average", tmp_path / "other.pt", *paths)


def test_ties_stay_though_a_format_has_only_one_of_their_names(tmp_path):
    first, second = torch.randn(2, 9).unbind()
    save_file({"embed": first}, tmp_path / "a.safetensors")
    paths = [tmp_path / "a.safetensors", *saved(tmp_path, [{"embed": second, "head": second}])]
    sw.average(paths, tmp_path / "out.pt")
    found = torch.load(tmp_path / "out.pt")
    assert found["head"].data_ptr() == found["embed"].data_ptr()
    assert_bit_equal(found["head"], mean_of([{"w": first}, {"w": second}])["w"])


def test_quantised_folders_are_averaged_by_their_values(tmp_path):
    values = [write_blocks(tmp_path / name, {"w": (700, 900)}) for name in "ab"]
    arguments = "average", tmp_path / "out", tmp_path / "a", tmp_path / "b", "--to", "hf"
    assert "Give the policy `dequantize`" in refusal(*arguments)
    shardwright(*arguments, "--policy", "dequantize", ranks=2)
    expected = mean_of([{"w": one["w"].bfloat16()} for one in values])
    assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), expected)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"w": torch.ones(2)}, "Only in"),
        ({"w": torch.ones(2), "ids": torch.arange(3), "more": torch.ones(1)}, "more"),
        ({"w": torch.ones(3), "ids": torch.arange(3)}, r"float32 \[3\]"),
        (
            {"w": torch.ones(2, dtype=torch.int32), "ids": torch.arange(3)},
            "int32|no floating-point",
        ),
        ({"w": torch.ones(2), "ids": torch.arange(3) + 1}, '"ids" is int64, which is not averaged'),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_checkpoints_that_do_not_fit_each_other(tmp_path, other, cause):
    paths = saved(tmp_path, [other, {"w": torch.ones(2), "ids": torch.arange(3)}])
    for order in paths, paths[::-1]:
        with pytest.raises(sw.MismatchError, match=cause):
            sw.average(order, tmp_path / "out.pt")
    assert not (tmp_path / "out.pt").exists()


def test_mistakes_in_the_arguments(tmp_path):
    a, b = saved(tmp_path, [{"w": torch.ones(2)}] * 2)
    out = tmp_path / "out.pt"
    assert "two checkpoints or more" in refusal("average", a, b, "--overwrite")
    assert "one of its sources" in refusal("average", a, a, b, "--overwrite")
    assert "3 weights for 2" in refusal("average", out, a, b, "--weights", 1, 2, 3)
    for weights in (1, -1), (1, "nan"), (1, "inf"):
        assert "sum above zero" in refusal("average", out, a, b, "--weights", *weights)
    assert "one run folder" in refusal("average", out, a, b, "--last", 2)
