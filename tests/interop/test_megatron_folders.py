"""The folder that `--to megatron` writes, and rank files of more ranks than the tests can run."""

import argparse
import os
import shutil

import pytest
import torch

import bucket_servers
import shardwright as sw
from harness import assert_same_tensors, refusal, shardwright
from megatron_names import WHOLE_MODEL

TRACKER = "latest_checkpointed_iteration.txt"


def small_model(seed):
    torch.manual_seed(seed)
    return {name: torch.randn([4] if "norm" in name else [8, 4]) for name in WHOLE_MODEL}


def write(seed, tmp_path, destination, *options, how=shardwright):
    torch.save(small_model(seed), tmp_path / "model.pt")
    return how("convert", tmp_path / "model.pt", destination, "--to", "megatron", *options)


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_release_is_replaced_only_on_request(tmp_path):
    run = tmp_path / "run"
    write(1, tmp_path, run, "--shards", 2)
    before = files_in(run)
    assert before[TRACKER] == b"release"
    assert "--overwrite" in write(2, tmp_path, run, how=refusal)
    assert files_in(run) == before
    (run / "notes.txt").write_text("mine")
    write(2, tmp_path, run, "--overwrite")
    assert_same_tensors(sw.read(run, "megatron-whole"), small_model(2))
    own = ".metadata", "__0_1.distcp", "__1_1.distcp", "common.pt", "metadata.json"
    assert files_in(run).keys() == {TRACKER, "notes.txt", *(f"release/{name}" for name in own)}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [(TRACKER, "500", "a training run"), ("model.safetensors", "", "read in place")],
)
def test_a_run_or_another_checkpoint_is_never_written_over(tmp_path, name, text, cause):
    (run := tmp_path / "run").mkdir()
    (run / name).write_text(text)
    assert cause in write(1, tmp_path, run, "--overwrite", how=refusal)
    assert os.listdir(run) == [name]


def test_a_write_that_fails_leaves_things_as_they_were(tmp_path):
    write(1, tmp_path, tmp_path / "old")
    before = files_in(tmp_path / "old")
    # This is found only as the bytes pass.
    model = small_model(2) | {"decoder.final_layernorm.weight": torch.full([4], 1e9)}
    torch.save(model, tmp_path / "large.pt")
    how = "--to", "megatron", "--dtype", "float16", "--overwrite"
    for name in ("old", "new/run"):
        assert "final_layernorm" in refusal("convert", tmp_path / "large.pt", tmp_path / name, *how)
    assert files_in(tmp_path / "old") == before
    assert not (tmp_path / "new").exists()


def test_a_live_state_is_saved_and_extra_state_is_not_lost_silently(tmp_path):
    extra = {"decoder.layers.0.mlp.linear_fc2._extra_state": torch.ones(9, dtype=torch.uint8)}
    report = sw.save(small_model(1) | extra, tmp_path, "megatron")
    assert "linear_fc2._extra_state" in report.warnings[0]
    assert_same_tensors(sw.read(tmp_path, "megatron-whole"), small_model(1))


@pytest.mark.parametrize("name", WHOLE_MODEL)
def test_a_model_without_one_of_its_weights_is_refused(tmp_path, name):
    state = small_model(1)
    del state[name]
    with pytest.raises(sw.UsageError, match="no whole model"):
        sw.save(state, tmp_path, "megatron")


def test_float8_weights_are_refused(tmp_path):
    with pytest.raises(sw.UsageError, match="without its scales"):
        state = {name: t.to(torch.float8_e4m3fn) for name, t in small_model(1).items()}
        sw.save(state, tmp_path, "megatron")


def test_in_a_bucket(tmp_path, monkeypatch):
    with bucket_servers.moto() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        bucket = server.new_bucket()
        url = f"s3://{bucket}/run"
        write(1, tmp_path, url)
        assert "--overwrite" in write(2, tmp_path, url, how=refusal)
        assert_same_tensors(sw.read(url, "megatron-whole"), small_model(1))
        shardwright(
            "convert", tmp_path / "model.pt", url, "--to", "megatron", "--overwrite", ranks=2
        )
        assert_same_tensors(sw.read(url, "megatron-whole"), small_model(2))
        assert len(server.keys(bucket)) == 7
        assert f"run/{TRACKER}" in server.keys(bucket)


def whole_experts():
    torch.manual_seed(0)
    model = {}
    for layer in (f"decoder.layers.{n}." for n in range(2)):
        model[layer + "mlp.router.weight"] = torch.randn(4, 6)
        model[layer + "self_attention.linear_proj.weight"] = torch.randn(6, 4)
        for e in range(4):
            model[f"{layer}mlp.experts.local_experts.{e}.linear_fc1.weight"] = torch.randn(8, 6)
            model[f"{layer}mlp.experts.local_experts.{e}.linear_fc2.weight"] = torch.randn(6, 4)
    return model


def write_grouped_ranks(folder, parts, places):
    """2 stages, 2 tensor- and 2 expert-parallel ranks, with each expert cut into `parts`."""
    model = whole_experts()
    sizes = {f"{kind}_model_parallel_size": 2 for kind in ("tensor", "pipeline", "expert")}
    args = argparse.Namespace(**sizes, num_experts=4, expert_tensor_parallel_size=parts)
    for stage in range(2):
        whole = {k.split(".", 3)[3]: t for k, t in model.items() if f"layers.{stage}." in k}
        for rank, expert_rank in places:
            projection = "self_attention.linear_proj.weight"
            own = {
                "mlp.router.weight": whole["mlp.router.weight"],
                projection: whole[projection].chunk(2, 1)[rank],
                "mlp.experts.linear_fc1._extra_state": torch.tensor([expert_rank]),
            }
            for i in range(2):
                expert = f"mlp.experts.local_experts.{2 * expert_rank + i}."
                halves = whole[expert + "linear_fc1.weight"].chunk(2)
                own[f"mlp.experts.linear_fc1.weight{i}"] = torch.cat(
                    [half.chunk(parts)[rank % parts] for half in halves]
                )
                down = whole[expert + "linear_fc2.weight"]
                own[f"mlp.experts.linear_fc2.weight{i}"] = down.chunk(parts, 1)[rank % parts]
            own = {"decoder.layers.0." + name: tensor.clone() for name, tensor in own.items()}
            (place := folder / f"mp_rank_{rank:02}_{stage:03}_{expert_rank:03}").mkdir()
            saved = {"args": args, "checkpoint_version": 3.0, "model": own}
            torch.save(saved, place / "model_optim_rng.pt")


ALL_PLACES = [(0, 0), (0, 1), (1, 0), (1, 1)]
WHOLE = {"select": "model", "rules": [{"include": "megatron-whole"}]}


@pytest.mark.parametrize(
    ("parts", "places"), [(2, ALL_PLACES), (1, ALL_PLACES), (1, [(0, 0), (1, 1)])]
)
def test_grouped_experts_are_numbered_through_all_ranks(tmp_path, parts, places):
    write_grouped_ranks(tmp_path, parts, places)
    assert_same_tensors(sw.read(tmp_path, WHOLE), whole_experts())


def test_expert_ranks_that_are_missing_or_differ_are_refused(tmp_path):
    write_grouped_ranks(tmp_path, 2, ALL_PLACES)
    path = tmp_path / "mp_rank_01_001_001/model_optim_rng.pt"
    saved = torch.load(path, weights_only=False)
    saved["model"]["decoder.layers.0.self_attention.linear_proj.weight"] += 1
    torch.save(saved, path)
    with pytest.raises(sw.MismatchError, match=r"layers\.1\.self_attention\.linear_proj"):
        sw.read(tmp_path, WHOLE)
    saved["model"]["decoder.layers.0.mlp.experts.weight1"] = torch.ones(2)
    torch.save(saved, path)
    assert "several experts in one tensor" in refusal("inspect", tmp_path)
    shutil.rmtree(path.parent)
    assert "unequal numbers of stages" in refusal("inspect", tmp_path)
    shutil.rmtree(tmp_path / "mp_rank_01_000_001")
    assert "expert-parallel rank 1 is missing" in refusal("inspect", tmp_path)
