"""`plan`, and the policies that it suggests."""

import pytest
import torch
import torchvision

from harness import assert_same_tensors, refusal, shardwright, shardwright_json


def test_it_names_sources_and_rules_and_foretells_the_reads(tmp_path):
    torch.save({f"l.{name}": torch.rand(512, 300) for name in "qkv"}, tmp_path / "a.pt")
    (tmp_path / "p.yaml").write_text("""rules:
  - concat: {from: ["*.q", "*.k"], to: "*.qk"}
  - transpose: "*.qk"
""")
    how = {"cwd": tmp_path}
    plan = shardwright_json("plan", "a.pt", "--policy", "p.yaml", "--ranks", 3, **how)
    rules = ["p.yaml:2 (concat)", "p.yaml:3 (transpose)"]
    fused = {"name": "l.qk", "dtype": "float32", "shape": [300, 1024], "sources": ["l.q", "l.k"]}
    assert plan["tensors"][0] == fused | {"rules": rules}
    loaded = shardwright_json("load", "a.pt", "--policy", "p.yaml", ranks=3, **how)
    for planned, real in zip(plan["ranks"], loaded["ranks"], strict=True):
        for key in ("bytes_needed", "bytes_read", "reads", "files_opened"):
            assert planned[key] == real[key], key
    text = shardwright("plan", "a.pt", "--policy", "p.yaml", "--ranks", 4096, **how).stdout
    assert "from l.q, l.k\n    by p.yaml:2 (concat), p.yaml:3 (transpose)" in text
    assert "on 4096 ranks" in text
    assert "cannot run backwards: p.yaml:2" in refusal(
        "plan", "a.pt", "--policy", "p.yaml", "--reverse", **how
    )


def suggested(folder, saved, model):
    """The suggestion, once it has been seen to give the model's very tensors."""
    torch.save(saved, folder / "saved.pt")
    torch.save(model, folder / "model.pt")
    result = shardwright("plan", "saved.pt", "--like", "model.pt", "--suggest", cwd=folder)
    assert result.stderr == ""
    (folder / "p.yaml").write_text(result.stdout)
    shardwright("convert", "saved.pt", "out.pt", "--policy", "p.yaml", cwd=folder)
    assert_same_tensors(torch.load(folder / "out.pt"), model)
    return [line.strip() for line in result.stdout.splitlines() if "#" not in line]


@pytest.fixture(scope="module")
def resnet():
    state = torchvision.models.resnet18().state_dict()
    return {name: torch.rand([min(n, 8) + n // 64 for n in t.shape]) for name, t in state.items()}


def test_it_suggests_the_subtree_wrapper_and_prefix(tmp_path, resnet):
    def wrapped(scale):
        return {f"module.model.{name}": tensor * scale for name, tensor in resnet.items()}

    snapshot = {
        "epoch": 3,
        "ema": wrapped(2),
        "state_dict": wrapped(1),
        "optimizer": {0: torch.ones(3)},
    }
    lines = suggested(tmp_path, snapshot, resnet)
    assert lines == ["select: 'state_dict'", "rules:", "- unwrap", "- strip_prefix: 'model'"]
    assert "# CHECK: so has ema." in (tmp_path / "p.yaml").read_text()
    shardwright("diff", "saved.pt", "model.pt", "--policy", "lightning", cwd=tmp_path)


def test_it_suggests_renames_by_pattern(tmp_path, resnet):
    def rename(name):
        return name.replace("downsample.0", "downsample.conv").replace(
            "downsample.1", "downsample.bn"
        )

    assert suggested(tmp_path, resnet, {rename(name): t for name, t in resnet.items()})[1:] == [
        "- rename: {from: '*.downsample.0.*', to: '*.downsample.conv.*'}",
        "- rename: {from: '*.downsample.1.*', to: '*.downsample.bn.*'}",
    ]
    shardwright("diff", "saved.pt", "model.pt", "--policy", "resnet-named-downsample", cwd=tmp_path)


def test_it_suggests_transposes_and_owns_up_to_what_it_leaves(tmp_path):
    saved = {f"h.{n}.{part}.w": torch.rand(2, 3) for n in range(3) for part in ("up", "down")}
    model = {f"blocks.{name[2:]}": tensor.T for name, tensor in saved.items()}
    assert len(suggested(tmp_path, saved, model)) == 3
    torch.save(model | {"head": torch.ones(7)}, tmp_path / "model.pt")
    result = shardwright("plan", "saved.pt", "--like", "model.pt", "--suggest", cwd=tmp_path)
    assert result.stdout.endswith("would allow:\n#   head\n")
    assert "only part" in result.stderr


def test_it_keeps_renumbered_layers_in_order(tmp_path):
    saved = {f"net.{2 * n}.weight": torch.rand(4, 4) for n in range(3)}
    model = {f"layers.{n}.weight": tensor for n, tensor in enumerate(saved.values())}
    assert "{0: 0, 2: 1, 4: 2}" in suggested(tmp_path, saved, model)[-1]
