"""`diff` and `verify`."""

import json

import pytest
import torch
from safetensors.torch import save_file

from harness import refusal, shardwright, shardwright_json


@pytest.fixture
def diff(tmp_path):
    """The differences of two states, by name and kind."""

    def differences(first, second, *options, **how):
        paths = [tmp_path / "a.pt", tmp_path / "b.pt"]
        for state, path in zip((first, second), paths, strict=True):
            torch.save(state, path)
        result = shardwright("diff", *paths, "--json", *options, status=None, **how)
        found = json.loads(result.stdout)["differences"]
        assert result.returncode == (1 if found else 0)
        return {(item.pop("name"), item.pop("kind")): item for item in found}

    return differences


def test_each_kind_of_difference(diff, tmp_path):
    w = torch.ones(2, 3)
    first = {"same": w, "a": w, "dtype": w, "shape": w, "nested": {"lr": 0.1, "n": 1}, "kind": w}
    second = {
        "same": w,
        "b": 1,
        "dtype": w.half(),
        "shape": w.t(),
        "nested": {"lr": 0.2, "n": 1},
        "kind": 3,
    }
    found = diff(first, second)
    assert set(found) == {
        ("a", "only_in_first"),
        ("b", "only_in_second"),
        ("dtype", "dtype"),
        ("shape", "shape"),
        ("nested.lr", "value"),
        ("kind", "value"),
    }
    assert found["nested.lr", "value"] == {"first": "0.1", "second": "0.2"}
    text = shardwright("diff", tmp_path / "a.pt", tmp_path / "b.pt", status=1).stdout
    assert "nested.lr: 0.1 in A, 0.2 in B" in text


@pytest.mark.parametrize("ranks", [None, 3])
def test_the_largest_difference_and_its_position(diff, ranks):
    first = torch.randn(700, 30, 50).round()
    second = first.clone()
    second[3, 0, 0] += 1
    second[400, 29, 7] -= 64
    second[699, 29, 49] += 2
    found = diff({"w": first}, {"w": second}, "--memory", "1MiB", ranks=ranks)["w", "elements"]
    assert (found["count"], found["largest"], found["position"]) == (3, 64, [400, 29, 7])
    assert float(found["second"]) == second[400, 29, 7]


def test_long_values_are_shown_where_they_part_and_empty_dicts_count(diff):
    found = diff({"text": "x" * 999 + "one", "a": {}}, {"text": "x" * 999 + "two", "b": {}})
    assert set(found) == {("text", "value"), ("a", "only_in_first"), ("b", "only_in_second")}
    assert "xone" in found["text", "value"]["first"] and len(found["text", "value"]["first"]) < 99


def test_tolerances_are_those_of_isclose(diff):
    torch.manual_seed(0)
    first = torch.randn(5000, dtype=torch.float64)
    second = first.bfloat16()
    for atol, rtol in [(1e-3, 0), (0, 2e-3), (1e-4, 1e-3)]:
        found = diff(first, second, "--atol", atol, "--rtol", rtol)["tensor", "elements"]
        assert found["count"] == (~torch.isclose(first, second.double(), rtol, atol)).sum()


def test_bits_count_unless_there_is_a_tolerance(diff):
    nan = float("nan")
    first = {
        "zero": torch.tensor([0.0, nan]),
        "large": torch.tensor([2**62]),
        "nan": torch.tensor([nan]),
    }
    second = {
        "zero": torch.tensor([-0.0, nan]),
        "large": torch.tensor([2**62 + 1]),
        "nan": torch.ones(1),
    }
    assert [name for name, _ in diff(first, second)] == ["large", "nan", "zero"]
    assert [name for name, _ in diff(first, second, "--atol", 0.5)] == ["large", "nan"]


def test_the_policy_applies_to_the_first(diff):
    w = torch.ones(2)
    assert (
        diff(
            {"state_dict": {"module.w": w}},
            {"w": w},
            "--select",
            "state_dict",
            "--policy",
            "unwrap",
        )
        == {}
    )


@pytest.mark.parametrize("kind", ["torch", "dcp", "torch-sharded", "hdf5"])
def test_verify_names_each_damaged_tensor(tmp_path, kind):
    state = {name: torch.randn(300, 1000) for name in ("first", "sound", "third")}
    save_file(state, tmp_path / "source")
    path = tmp_path / "out"
    shardwright("convert", tmp_path / "source", path, "--to", kind, "--shards", 2, "--no-sync")
    report = shardwright_json("verify", path, ranks=2)
    assert (report["problems"], report["tensors"], report["bytes_unverified"]) == ([], 3, 0)
    assert report["bytes_read"] >= 3_600_000

    for file in path.iterdir() if path.is_dir() else [path]:
        content = bytearray(file.read_bytes())
        for name, row in (("first", 70), ("third", 220)):
            if (at := content.find(state[name][row].numpy().tobytes())) > 0:
                content[at] ^= 1
        file.write_bytes(content)

    for ranks in (None, 3):
        problems = shardwright_json("verify", path, "--memory", "1MiB", ranks=ranks, status=1)[
            "problems"
        ]
        named = [[name for name in state if f'"{name}"' in text] for text in problems]
        assert sorted(named) == [["first"], ["third"]]


def test_verify_covers_the_storage_that_no_view_shows(tmp_path):
    base = torch.randn(1000)
    torch.save({"view": base[:10]}, tmp_path / "a.pt")
    content = bytearray((tmp_path / "a.pt").read_bytes())
    content[content.index(base[900:].numpy().tobytes())] ^= 1
    (tmp_path / "a.pt").write_bytes(content)
    assert "checksum" in shardwright("verify", tmp_path / "a.pt", status=1).stdout


def test_verify_tells_damage_from_a_wrong_path_and_says_what_has_no_checksum(tmp_path):
    save_file({"w": torch.ones(256)}, path := tmp_path / "a")
    assert "No checksum covers 1.00 KiB" in shardwright("verify", path).stdout
    path.write_bytes(path.read_bytes()[:-1])
    assert "truncated" in shardwright("verify", path, status=1).stdout
    assert "absent" in refusal("verify", tmp_path / "absent")
    assert "truncated" in refusal("diff", path, path)
