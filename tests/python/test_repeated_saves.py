"""An asynchronous save reuses much of the last one's plan. Nothing that it writes may be stale."""

import gc
import random
import weakref

import pytest
import torch

import shardwright as sw


def noise(*shape):
    return torch.rand(shape)


def same_memory(state, change):
    state["model"]["a"] = change(state["model"]["a"])


def reverse(state):
    state["model"] = dict(reversed(state["model"].items()))


CHANGES = {
    "in place": lambda s: s["model"]["a"].copy_(noise(*s["model"]["a"].shape)),
    "replaced": lambda s: s["model"].update(b=noise(*s["model"]["b"].shape)),
    "moved": lambda s: s["model"]["b"].set_(noise(*s["model"]["b"].shape)),
    "resized": lambda s: s["model"]["b"].set_(noise(random.randrange(4), random.randrange(1, 50))),
    "transposed": lambda s: same_memory(s, torch.t),
    "negated": lambda s: same_memory(s, torch._neg_view),
    "taken for integers": lambda s: s["model"].update(e=s["model"]["b"].view(torch.int32)),
    "another dtype": lambda s: s["model"].update(c=noise(3).to(random.choice([torch.half, float]))),
    "tied": lambda s: s["model"].update(c=s["model"]["b"]),
    "tied into a list": lambda s: s.update(listed=[s["model"]["b"]]),
    "untied": lambda s: s.update(listed=[noise(*s["listed"][0].shape)]),
    "a new name": lambda s: s["model"].update(d=noise(2)),
    "a lost name": lambda s: s["model"].pop("d", None),
    "reordered": reverse,
    "a value": lambda s: s["model"].update(rate=random.choice([None, "text", random.random()])),
    "a large value": lambda s: s.update(seen=[random.random()] * 500),
    "no longer a tensor": lambda s: s["model"].update(c=7),
}


def assert_same(found, expected):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        for key, item in expected.items():
            assert_same(found[key], item)
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    else:
        assert found == expected


def test_every_save_has_the_state_of_its_moment(tmp_path):
    random.seed(0)
    model = {"a": noise(6, 6), "rate": 0.5, "b": noise(4, 9), "c": noise(3)}
    state = {"model": model, "listed": [noise(4, 9)], "seen": [0] * 500}
    reused = set()
    for step, change in enumerate(random.sample([*CHANGES] * 8, 8 * len(CHANGES))):
        CHANGES[change](state)
        if sw.async_save(state, tmp_path / str(step), sync=False).result().reused_plan:
            reused.add(change)
        found = sw.read(tmp_path / str(step))
        assert_same(found, state)
        for place in (lambda s: s["model"]["c"], lambda s: s["listed"][0]):
            is_tied = place(state) is state["model"]["b"]
            if state["model"]["b"].numel():
                assert (place(found) is found["model"]["b"]) == is_tied, (step, change)
    assert reused >= {"in place", "replaced", "moved", "a value", "a large value"}


def test_one_address_is_saved_as_what_it_holds_now(tmp_path):
    memory = torch.randn(4, 4, dtype=torch.complex64)
    views = [memory, memory.conj(), memory, memory.t(), memory[:2], memory.view(torch.int64)]
    views += [memory.real, memory.conj().imag, memory.imag, torch.nn.Parameter(memory), memory]
    for step, view in enumerate(views * 2):
        memory.data.mul_(2)
        sw.async_save({"w": view}, tmp_path / str(step), sync=False).result()
        found = sw.read(tmp_path / str(step))["w"]
        assert type(found) is type(view)
        assert_same(found, view)


def test_a_save_keeps_no_tensor_alive(tmp_path):
    state = {"w": noise(3)}
    reference = weakref.ref(state["w"])
    sw.async_save(state, tmp_path / "saved").result()
    state.clear()
    assert reference() is None


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(tmp_path, is_enabled):
    model, during_hook = torch.nn.Linear(2, 2), []
    model.register_load_state_dict_post_hook(lambda *_: during_hook.append(gc.isenabled()))
    (gc.enable if is_enabled else gc.disable)()
    try:
        sw.async_save(model, tmp_path / "saved").result()
        sw.load(model, tmp_path / "saved")
        with pytest.raises(sw.MismatchError):
            sw.load(torch.nn.Linear(3, 3), tmp_path / "saved")
        assert [gc.isenabled(), *during_hook] == [is_enabled] * 2
    finally:
        gc.enable()


def test_a_hook_may_switch_the_garbage_collector_off(tmp_path):
    model = torch.nn.Linear(2, 2)
    model.register_load_state_dict_post_hook(lambda *_: gc.disable())
    sw.save(model, tmp_path / "saved")
    try:
        sw.load(model, tmp_path / "saved")
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.t(), lambda t: t[30:, ::7]])
def test_a_tensor_that_reaches_beyond_its_storage_is_refused(tmp_path, view):
    state = {"w": view(torch.ones(60, 64))}
    sw.async_save(state, tmp_path / "saved").result()
    state["w"].untyped_storage().resize_(60 * 64 * 4 - 1)
    for call in (sw.load, sw.save, sw.async_save):
        with pytest.raises(sw.UsageError, match=r"w.*storage shrunk"):
            call(state, tmp_path / ("saved" if call is sw.load else "other"))
