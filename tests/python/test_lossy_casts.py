"""No way of casting turns a value into another silently: not by overflow, nor by losing a scale."""

import json

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import shardwright as sw
from harness import load_error, refusal, shardwright, shardwright_json
from torch_names import add_pre_hook

OVERFLOW = r'tensor "[a-z.]*running_var" has the value 100000, which float16 cannot hold'
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def with_large_variance():
    norm = torch.nn.BatchNorm1d(40)
    norm.running_var[37] = 1e5
    return norm


def write_policy(folder, policy):
    (folder / "policy.yaml").write_text(json.dumps(policy))
    return folder / "policy.yaml"


@pytest.mark.parametrize("format", ["hdf5", "h5", "torch", "torch-legacy", "dcp", "safetensors"])
def test_every_load_refuses_an_overflow(tmp_path, format):
    sw.save(with_large_variance(), path := tmp_path / "saved", format)
    half = torch.nn.BatchNorm1d(40).half()
    for target in (half, half.state_dict()):
        with pytest.raises(sw.MismatchError, match=OVERFLOW):
            sw.load(target, path)
    with pytest.raises(dcp.CheckpointException, match=OVERFLOW):
        dcp.load(half.state_dict(), storage_reader=sw.StorageReader(path))
    rule = {"match": "running_var", "to": "float16", "overflow": "saturate"}
    sw.load(half, path, {"rules": [{"cast": rule}]})
    assert half.running_var.tolist() == [1] * 37 + [65504, 1, 1]


@pytest.mark.parametrize("read", ["direct", "shared"])
def test_an_overflow_on_one_rank_fails_all(tmp_path, read):
    torch.save(with_large_variance().state_dict(), tmp_path / "saved.pt")
    by = "rows" if read == "direct" else "replicated"
    message = load_error(tmp_path / "saved.pt", ranks=2, by=by, dtype=torch.float16, read=read)
    assert message.count('"running_var" has the value 100000') == 2


def test_an_overflow_of_what_a_hook_made_is_refused(tmp_path):
    def scale(module, state, prefix, *rest):
        state["running_var"] = state["running_var"] * 1e5

    sw.save(torch.nn.BatchNorm1d(2), tmp_path / "saved")
    half = torch.nn.BatchNorm1d(2).half()
    add_pre_hook(half, scale)
    with pytest.raises(sw.MismatchError, match=OVERFLOW):
        sw.load(half, tmp_path / "saved")


def test_an_overflow_is_not_taken_for_a_damaged_step(tmp_path):
    checkpoints = sw.Checkpointer(tmp_path)
    checkpoints.save(1, {"model": torch.nn.BatchNorm1d(40)})
    checkpoints.save(2, {"model": with_large_variance()})
    with pytest.raises(sw.MismatchError, match=OVERFLOW):
        checkpoints.resume({"model": torch.nn.BatchNorm1d(40).half()})


@pytest.mark.parametrize("how", ["dtype", "like", "rule"])
def test_a_conversion_refuses_an_overflow_and_reports_rounding(tmp_path, how):
    torch.save(with_large_variance().state_dict(), tmp_path / "large.pt")
    torch.save(torch.nn.BatchNorm1d(40).state_dict(), tmp_path / "small.pt")
    torch.save(torch.nn.BatchNorm1d(40).half().state_dict(), tmp_path / "like.pt")
    floats = ["weight", "bias", "running_mean", "running_var"]
    policy = write_policy(tmp_path, {"rules": [{"cast": {"match": floats, "to": "float16"}}]})
    options = {
        "dtype": ["--dtype", "float16"],
        "like": ["--like", tmp_path / "like.pt"],
        "rule": ["--policy", policy],
    }[how]
    before = set(tmp_path.iterdir())
    message = refusal("convert", tmp_path / "large.pt", tmp_path / "out.safetensors", *options)
    assert '"running_var" has the value 100000' in message
    assert set(tmp_path.iterdir()) == before

    report = shardwright_json("convert", tmp_path / "small.pt", tmp_path / "out.pt", *options)
    assert report["cast"] == [
        {"name": name, "from": "float32", "to": "float16", "narrows": True} for name in floats
    ]
    [warning] = report["warnings"]
    assert warning.startswith("rounded to a narrower dtype")


@pytest.mark.parametrize(
    ("saved", "dtype"),
    [
        (300.0, torch.int8),
        (1.5, torch.int64),
        (float("nan"), torch.int32),
        (2, torch.bool),
        (2**40, torch.int32),
        (2**24 + 1, torch.float32),
    ],
)
def test_storage_reader_changes_kind_only_if_no_value_changes(tmp_path, saved, dtype):
    torch.save(
        {"bad": torch.tensor([saved]), "good": torch.tensor([type(saved)(1)])},
        path := tmp_path / "a.pt",
    )
    with pytest.raises(dcp.CheckpointException, match='tensor "bad" has the value'):
        dcp.load({"bad": torch.zeros(1, dtype=dtype)}, storage_reader=sw.StorageReader(path))
    target = {"good": torch.zeros(1, dtype=dtype)}
    dcp.load(target, storage_reader=sw.StorageReader(path))
    assert target["good"].tolist() == [1]


# A weight's name and dtype, and its scale's name, as quantisation libraries write them.
SCALED = [
    ("fc.weight", torch.float8_e4m3fn, "fc.weight_scale_inv"),
    ("fc.weight", torch.float8_e4m3fn, "fc.weight_scale"),
    ("fc.weight", torch.float8_e5m2, "fc.scale_weight"),
    ("fc.weight", torch.float8_e4m3fn, "fc.scale"),
    ("fc.weight", torch.float8_e4m3fn, "fc.weight.scale"),
    ("experts.down_proj", torch.float8_e4m3fn, "experts.down_proj_scale_inv"),
    ("fc.weight._data", torch.int8, "fc.weight._scale"),
    ("fc.weight", torch.int8, "fc.weight_scale"),
    ("fc.weight", torch.int8, "fc.SCB"),
]


@pytest.mark.parametrize(("weight", "dtype", "scale"), SCALED)
def test_a_scaled_weight_never_changes_dtype_without_its_scale(tmp_path, weight, dtype, scale):
    saved = {weight: torch.full([2, 2], 96.0).to(dtype), scale: torch.full([1, 1], 1e-3)}
    safetensors.torch.save_file(saved, path := tmp_path / "saved.safetensors")
    cause = f'"{weight}" is [a-z0-9_]+ with its scale in "{scale}"'
    cast = {"match": weight, "to": "bfloat16"}
    drop = {"drop": scale}
    for policy in (
        None,
        {"unexpected": "ignore"},
        {"unexpected": [scale]},
        {"rules": [drop]},
        {"rules": [drop, {"cast": cast}]},
    ):
        target = {weight: torch.zeros(2, 2, dtype=torch.bfloat16)}
        with pytest.raises(sw.MismatchError, match=cause):
            sw.load(target, path, policy)
        with pytest.raises(dcp.CheckpointException, match=cause):
            dcp.load(target, storage_reader=sw.StorageReader(path, policy))
        assert not target[weight].any()
    with pytest.raises(sw.MismatchError, match=cause):
        sw.load(
            {"w": target[weight]}, path, {"rules": [drop, {"rename": {"from": weight, "to": "w"}}]}
        )
    with pytest.raises(sw.MismatchError, match=cause):
        sw.load({**target, scale: torch.ones(1, 1)}, path, {"keep": [scale]})
    with pytest.raises(sw.MismatchError, match=cause):
        sw.read(path, {"rules": [drop, {"cast": cast}]})

    # With its scale, in its own dtype, or on the user's word, it loads.
    sw.load(both := {weight: torch.zeros(2, 2), scale: torch.ones(1, 1)}, path)
    assert torch.equal(both[weight] * both[scale], torch.full([2, 2], 96.0) * 1e-3)
    sw.load({weight: torch.zeros(2, 2, dtype=dtype)}, path, {"rules": [drop]})
    sw.load(target, path, {"rules": [drop, {"cast": {**cast, "scales": "ignore"}}]})
    assert target[weight].tolist() == [[96, 96], [96, 96]]


def test_a_conversion_never_widens_a_scaled_weight(tmp_path):
    saved = {
        "fc.weight": torch.full([2, 2], 448.0).to(torch.float8_e4m3fn),
        "fc.weight_scale_inv": torch.full([1, 1], 1e-3),
    }
    torch.save(saved, source := tmp_path / "saved.pt")
    torch.save({"fc.weight": torch.zeros(2, 2)}, like := tmp_path / "like.pt")
    for policy, options in (
        ({"rules": [{"cast": {"match": "*", "to": "bfloat16"}}]}, []),
        (
            {
                "rules": [
                    {"transpose": "*.weight"},
                    {"cast": {"match": "*.weight", "to": "float32"}},
                ]
            },
            [],
        ),
        ({"unexpected": "ignore"}, ["--like", like]),
    ):
        policy = write_policy(tmp_path, policy)
        message = refusal("convert", source, tmp_path / "out.pt", "--policy", policy, *options)
        assert 'with its scale in "fc.weight_scale_inv"' in message
    shardwright("convert", source, tmp_path / "out.pt", "--dtype", "bfloat16")
    assert sw.diff(source, tmp_path / "out.pt") == []


def test_float8_without_a_scale_of_its_own_is_cast(tmp_path):
    saved = {
        "fc.weight": torch.full([2], 3.0).to(torch.float8_e4m3fn),
        "fc.input_scale": torch.ones(1),
        "norm.scale": torch.ones(2),
    }
    torch.save(saved, tmp_path / "saved.pt")
    sw.load(
        target := {"fc.weight": torch.zeros(2)}, tmp_path / "saved.pt", {"unexpected": "ignore"}
    )
    assert target["fc.weight"].tolist() == [3, 3]


def test_a_hook_may_apply_the_scales_itself(tmp_path):
    def dequantise(module, state, prefix, *rest):
        state["weight"] = state["weight"].float() * state.pop("weight_scale")

    saved = {
        "weight": torch.full([2, 2], 448.0).to(torch.float8_e4m3fn),
        "weight_scale": torch.tensor(0.25),
    }
    torch.save(saved, tmp_path / "saved.pt")
    model = torch.nn.Linear(2, 2, bias=False)
    add_pre_hook(model, dequantise)
    sw.load(model, tmp_path / "saved.pt")
    assert model.weight.tolist() == [[112, 112], [112, 112]]


def test_rules_never_leave_a_weight_beside_a_scale_that_does_not_fit(tmp_path):
    weight, scale = (
        torch.arange(16).view(4, 4).to(torch.int8),
        torch.tensor([[1.0], [10], [100], [1000]]),
    )
    saved = {
        "q.weight": weight,
        "q.weight_scale": scale,
        "k.weight": -weight,
        "k.weight_scale": 2 * scale,
    }
    torch.save(saved, path := tmp_path / "saved.pt")

    def rotary(match):
        return {"rotary": {"match": match, "heads": 1, "to": "halves"}}

    def swap(own):
        return {"rename": [{"from": f"{a}.{own}", "to": f"{b}.{own}"} for a, b in ("qk", "kq")]}

    for rule in (rotary("q.weight"), {"transpose": "q.weight"}):
        with pytest.raises(sw.PolicyError, match=r'not those of its scale "q.weight_scale"'):
            sw.read(path, {"rules": [rule]})
    with pytest.raises(sw.PolicyError, match="another weight's"):
        sw.read(path, {"rules": [swap("weight")]})
    for rules, expected in (
        ([rotary("q.*")], (weight * scale)[[0, 2, 1, 3]]),
        ([rotary("q.weight"), rotary("q.weight_scale")], (weight * scale)[[0, 2, 1, 3]]),
        ([swap("*")], -2 * weight * scale),
    ):
        tree = sw.read(path, {"rules": rules})
        assert torch.equal(tree["q.weight"] * tree["q.weight_scale"], expected)


def test_dtype_spares_what_describes_a_quantised_weight(tmp_path):
    saved = {f"m.weight.{name}": torch.rand(4) for name in ("absmax", "quant_map", "nested_absmax")}
    torch.save({"m.weight": torch.ones(8, 1).byte(), **saved}, tmp_path / "a.pt")
    shardwright("convert", tmp_path / "a.pt", tmp_path / "b.pt", "--dtype", "bfloat16")
    assert sw.diff(tmp_path / "a.pt", tmp_path / "b.pt") == []
