"""What keeps the package working across PyTorch's versions. `.ci/full pytorch` runs older ones."""

import ast
import re
import sys

import pytest
import torch

import shardwright as sw
from programs import ROOT, run, run_on_gloo

PRIVATE = re.compile(r"_[A-Za-z]\w*|torch\S*\._\S*")
OF_OTHERS = {
    *("_make", "_fields", "_replace"),  # namedtuple
    *("_getframe", "_exit"),  # sys, os
    *("_IGNORED_SIGNALS", "_target", "_start_method"),  # multiprocessing
    "_hf_hook",  # Accelerate
    *("_lr", "_lrs", "_lambdas", "_momentums", "_values"),  # The endings of any scheduler's keys.
    "_scale_inv",  # The ending of a block scale's name.
}


def is_about_another_library(path):
    return path.parent.name == "integrations" or path.match("_transformers/library.py")


def is_pytorchs(name):
    holders = torch, torch.ones(1), torch.nn.Linear(1, 1), torch.optim.SGD([torch.ones(1)])
    return name.startswith("torch") or any(hasattr(holder, name) for holder in holders)


def private_names_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            names = [node.attr]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from filter(PRIVATE.fullmatch, names)


def test_one_module_has_all_of_pytorchs_private_names():
    sample = "import torch._a\nfrom torch import _b\nx._c\ngetattr(x, '_d')"
    assert len(list(private_names_in(sample))) == 4
    users = {
        path.name
        for path in (ROOT / "python/shardwright").rglob("*.py")
        for name in set(private_names_in(path.read_text())) - OF_OTHERS
        if is_pytorchs(name) or not is_about_another_library(path)
    }
    assert users == {"_torch_internals.py"}


@pytest.mark.parametrize("version", ["2.3.1+cu121", "1.13.0", "2.3.0a0+git6ddf5cf"])
def test_an_older_pytorch_is_refused_before_anything_changes(version, tmp_path, monkeypatch):
    sw.save({"w": torch.ones(2)}, tmp_path / "a")
    monkeypatch.setattr(torch, "__version__", version)
    state = {"w": torch.zeros(2)}
    for call in (
        lambda: sw.load(state, tmp_path / "a"),
        lambda: sw.read(tmp_path / "a"),
        lambda: sw.save(state, tmp_path / "b"),
        lambda: sw.async_save(state, tmp_path / "b"),
        lambda: sw.Checkpointer(tmp_path / "run").save(1, state),
    ):
        with pytest.raises(sw.UsageError, match=r"is too old: Shardwright needs 2\.4 or later"):
            call()
    assert state["w"].tolist() == [0, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert sw.read(tmp_path / "a", library="numpy")["w"].tolist() == [1, 1]


def test_every_spread_resumes_as_every_other_on_more_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/interop"), prepend=":")
    for action, ranks in (("save", 2), ("resume", 3)):
        done = run_on_gloo(ROOT / "tests/python/resuming_ranks.py", tmp_path, action, ranks=ranks)
        assert done.stdout.count("passed") == ranks


def test_the_storage_classes_refuse_an_older_pytorch():
    script = "import torch, shardwright as sw; torch.__version__ = '2.3.1'; sw.StorageReader"
    assert "2.3.1 is too old" in run(sys.executable, "-c", script, status=1).stderr


def test_a_load_marks_its_tensors_as_changed_also_in_inference_mode(tmp_path):
    sw.save({"a": torch.ones(2), "b": torch.ones(2)}, tmp_path / "a")
    with torch.inference_mode():
        state = {"a": torch.zeros(2)}
    state["b"] = torch.zeros(2, requires_grad=True)
    loss = (state["b"] ** 2).sum()
    sw.load(state, tmp_path / "a")
    assert state["a"].tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
