"""Whatever a save accepts, a load gives back, in every format. A refusal replaces nothing."""

import collections
import copy
import random
import subprocess
import sys
import textwrap

import h5py
import numpy as np
import pytest
import torch

import shardwright as sw
from harness import shardwright
from torch_names import needs_pytorch

FORMATS = ["hdf5", "h5", "torch", "torch-legacy", "torch-sharded", "dcp", "safetensors", "hf"]


def save(state, path, format, **options):
    return sw.save(state, path, format, sync=False, whole_snapshot=True, **options)


def assert_same(found, expected, name="the state"):
    assert type(found) is type(expected), name
    if isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
        assert found.tobytes() == expected.tobytes(), name
    elif isinstance(expected, dict):
        assert list(map(repr, found)) == list(map(repr, expected)), name
        for key, item in expected.items():
            assert_same(found[key], item, f"{name}.{key!r:.20}")
    elif isinstance(expected, list | tuple | collections.deque):
        assert len(found) == len(expected), name
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs, name)
    else:
        is_equal = repr(found) == repr(expected) if type(found) is float else found == expected
        assert is_equal, name


class RandomStates:
    """Sizes lie on both sides of those from which values are packed, memoised and streamed."""

    KEYS = (0, 1, -1, "1", "a", "b", "a.b", "é", "a/b", "%", 2.5, None, (1, "x"), b"k", "k" * 100)

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.repeated = [self.string() for _ in range(3)]

    def string(self):
        size = self.dice.choice([0, 1, 64, 65, 1023, 4095, 4096, 5000])
        if self.dice.random() < 0.4:
            return self.dice.randbytes(size)
        return (self.dice.choice(["x", "é", "\0", "→𝄞", '"\\\n', "\udcff"]) * size)[:size]

    def scalar(self):
        numbers = [0, 255, 256, -1, 2**31, -(2**63), 2**63, 7**900, -0.0, 1e300, float("nan")]
        return self.dice.choice([None, True, False, *numbers, self.dice.random(), *self.repeated])

    def large(self):
        count = self.dice.choice([127, 128, 300, 1100])
        text = self.dice.choice(self.repeated)
        return self.dice.choice(
            [
                lambda: [text] * count,
                lambda: tuple(range(count)),
                lambda: [self.scalar() for _ in range(128)],
                lambda: [{"prompt": text, "n": [i]} for i in range(40)],
                lambda: [(i, [], ()) for i in range(count)],
                lambda: {i: i / 2 for i in range(1024)} if count == 128 else {},
                lambda: set(range(count)),
                lambda: collections.deque(range(count), 2000),
                lambda: collections.Counter(dict.fromkeys(range(3), count)),
                lambda: bytearray(self.dice.randbytes(count * 10)),
                lambda: self.dice.randbytes(300_000),
                lambda: "é→" * 150_000,
            ]
        )()

    def value(self, depth):
        kind = self.dice.randrange(7 if depth < 3 else 4)
        if kind < 3:
            return (self.scalar, self.string, self.large)[kind]()
        if kind == 3:
            shape = self.dice.choice([(), (0,), (3,), (2, 5)])
            dtype = self.dice.choice(["f4", "i8", "u1"])
            return np.full(shape, self.dice.randrange(1, 100), dtype)
        if kind == 4:
            items = [self.value(depth + 1) for _ in range(self.dice.randrange(4))]
            return self.dice.choice([list, tuple])(items)
        keys = self.dice.sample(self.KEYS, self.dice.randrange(4))
        mapping = self.dice.choice([dict, collections.OrderedDict])
        return mapping((key, self.value(depth + 1)) for key in keys)

    def state(self):
        return {"w": np.arange(4.0), **{f"v{i}": self.value(0) for i in range(5)}}


def blank(value):
    """A target with the tensors and keys of `value`, and none of its content."""
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    if type(value) in (dict, collections.OrderedDict):
        return type(value)((key, blank(item)) for key, item in value.items())
    if type(value) in (list, tuple) and len(value) < 4:
        return type(value)(map(blank, value))
    return None


@pytest.mark.parametrize("format", FORMATS)
def test_a_random_state_comes_back_or_leaves_the_last_one(tmp_path, format):
    path, last, refused = tmp_path / "checkpoint", None, 0
    for seed in range(16):
        state = RandomStates(seed).state()
        try:
            save(state, path, format, overwrite=True)
            last = state
        except (sw.FormatError, sw.UsageError) as error:
            assert "the name" in str(error) or "its name" in str(error), seed
            refused += 1
        if last is not None:
            assert_same(sw.read(path, library="numpy"), last, f"seed {seed}")
            sw.load(target := blank(last), path)
            assert_same(target, last, f"seed {seed}, loaded")
    assert refused <= 3


@pytest.mark.parametrize("format", ["torch", "torch-legacy"])
@needs_pytorch("2.6", "bytes and sets in weights_only loads")
def test_pytorch_reads_the_same_plain_values(tmp_path, format):
    text = "é" * 5000
    state = {
        "prompts": [text] * 200,
        "between": text,
        "rows": [{"id": i, "bytes": b"\xff" * i, "pair": (0.5, None)} for i in range(1, 200)],
        "blob": random.Random(0).randbytes(600_000),
        "queue": collections.deque(range(200)),
        "array": bytearray(b"\x80" * 5000),
    }
    save(state, tmp_path / "a.pt", format)
    assert_same(torch.load(tmp_path / "a.pt", weights_only=False), state)
    del state["queue"]
    save(state, tmp_path / "b.pt", "torch")
    assert_same(torch.load(tmp_path / "b.pt", weights_only=True), state)


@pytest.mark.parametrize("format", ["torch", "torch-legacy", "torch-sharded", "dcp"])
def test_text_that_repeats_past_the_readers_allowance_comes_back(tmp_path, format):
    # The set keeps the second list from being packed. DCP's items share one allowance.
    state = {"packed": ["x" * 4000] * 18_000, "walked": [{0}, *["y" * 1000] * 2000]}
    save(state, tmp_path / "c", format)
    assert sw.read(tmp_path / "c") == state


def test_a_conversion_writes_repeated_text_that_it_can_read(tmp_path):
    sw.save(state := {"prompts": ["x" * 40_000] * 1800}, tmp_path / "native", sync=False)
    shardwright("convert", tmp_path / "native", tmp_path / "a.pt", "--no-sync")
    assert sw.read(tmp_path / "a.pt") == state


def test_a_list_too_long_for_an_attribute_comes_back_from_plain_hdf5(tmp_path):
    state = {"w": np.ones(2), "short": list(range(200)), "long": [70_000] * 600_000}
    save(state, tmp_path / "a.h5", "h5")
    assert sw.read(tmp_path / "a.h5")["long"] == state["long"]
    with h5py.File(tmp_path / "a.h5") as file:
        assert list(file.attrs["short"]) == state["short"]
        assert list(file["w"]) == [1, 1]


@pytest.mark.parametrize("format", ["torch", "dcp", "safetensors"])
def test_a_state_past_the_readers_limit_replaces_nothing(tmp_path, format):
    save({"w": np.ones(2)}, path := tmp_path / "last", format)
    # A pickle takes two bytes for each of these.
    size = 80 << 20 if format == "safetensors" else 257 << 20
    with pytest.raises(sw.FormatError, match=r"can be read back|safetensors allows"):
        save({"w": np.zeros(2), "blob": b"\xff" * size}, path, format, overwrite=True)
    assert_same(sw.read(path, library="numpy"), {"w": np.ones(2)})


def test_keys_that_spell_one_name_resume(tmp_path):
    state = {"w": np.ones(1), "counts": {1: 5, "1": 6}, "log": {"a.b": 1, "a": {"b": 2}}}
    sw.Checkpointer(tmp_path).save(1, state)
    target = blank(state)
    assert sw.Checkpointer(tmp_path).resume(target) == 1
    assert_same(target, state)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({1: 5, "1": 6}, 'two values have the name "1"'),
        ({"m": {"a.b": np.ones(1), "a": {"b": np.ones(1)}}}, r'have the name "m\.a\.b"'),
        ({"d": {float("nan"): 1, float("nan"): 2}}, "two keys"),
        ({"text": "\ud800"}, "surrogate"),
        ({"text": ["\udcc3\udca9"] * 200}, "surrogate"),
    ],
)
def test_what_no_load_could_give_back_is_refused(tmp_path, state, cause):
    with pytest.raises(sw.UsageError, match=cause):
        sw.save(state, tmp_path / "c")
    assert not (tmp_path / "c").exists()


def test_a_changed_large_value_is_saved_under_the_reused_plan(tmp_path):
    run = sw.Checkpointer(tmp_path)
    run.save(1, {"w": np.ones(1), "seen": list(range(500))})
    assert run.save(2, {"w": np.ones(1), "seen": list(range(600))}).reused_plan
    run.resume(target := {"w": np.ones(1), "seen": []})
    assert target["seen"] == list(range(600))


@pytest.mark.parametrize("format", ["torch", "hdf5", "dcp"])
def test_a_pickled_optimizer_keeps_the_tensors_that_are_its_keys(tmp_path, format):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    inner = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    torch.save({"model": model.state_dict(), "scheduler": {"after": inner}}, tmp_path / "a.pt")

    save(sw.read(tmp_path / "a.pt"), tmp_path / "again", format)

    for path in (tmp_path / "a.pt", tmp_path / "again"):
        tree = sw.read(path)
        record = tree["scheduler"]["after"].parts["state"]["optimizer"]
        assert (record.kind, record.name) == ("instance", "SGD")
        (weight, state), _ = record.parts["state"]["state"].items()
        assert torch.equal(weight, model.weight)
        assert torch.equal(state["momentum_buffer"], torch.ones(2, 2))
    if format == "torch":
        built = torch.load(tmp_path / "again", weights_only=False)["scheduler"]["after"].optimizer
        first = built.param_groups[0]["params"][0]
        assert torch.equal(built.state[first]["momentum_buffer"], torch.ones(2, 2))


class Claims:
    """Pickles as any call, with any state."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_odd_files_raise_only_our_errors(tmp_path):
    tensor = torch.ones(1)
    described = collections.OrderedDict(w=tensor)
    described._metadata = {"": tensor}
    values = [
        {(tensor, 1): 2},
        {tensor},
        described,
        Claims(np.dtype, ("f4",), {"no": "tuple"}),
        Claims(collections.deque, ((), "long")),
        {Claims(copy.copy, (1,)): 2},
    ]
    outcomes = []
    for value in values:
        torch.save({"v": value}, tmp_path / "odd.pt")
        try:
            outcomes.append(type(sw.read(tmp_path / "odd.pt")["v"]))
        except sw.FormatError:
            outcomes.append(None)
    assert outcomes == [dict, set, None, sw.Foreign, sw.Foreign, None]


MEASURE = """
    import numpy, os, sys, shardwright as sw

    def kib(key):
        return int(next(l for l in open("/proc/self/status") if l.startswith(key)).split()[1])

    def measure(kind, format):
        value = {
            "bytes": lambda: b"\\xff" * (16 << 20),
            "text": lambda: "x" * (16 << 20),
            "list": lambda: list(range(1000, 201_000)),
        }[kind]()
        size = sys.getsizeof(value) + (kind == "list" and sum(map(sys.getsizeof, value)))
        path, w = f"{sys.argv[1]}/{kind}-{format}", numpy.ones(1)
        sw.save({"w": w}, path + "-first", format or None, sync=False)  # This loads the code.
        before = kib("VmRSS")
        if format == "hdf5":  # The values of the checkpoint that is replaced take no memory.
            sw.save({"w": w, "value": value}, path, sync=False)
        if format:
            sw.save({"w": w, "value": value}, path, format, sync=False, overwrite=True)
        else:
            sw.Checkpointer(path).async_save(1, {"w": w, "own": sw.PerRank(value)}).result()
        print(kind, format or "run", (kib("VmHWM") - before) * 1024 / size, flush=True)

    for kind in ("bytes", "text", "list"):
        for format in [*sys.argv[2:], ""]:
            if os.fork() == 0:
                measure(kind, format)
                os._exit(0)
            assert os.wait()[1] == 0
"""


def test_a_large_value_takes_at_most_twice_its_size(tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(MEASURE), tmp_path, *FORMATS]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert len(lines) == 3 * (len(FORMATS) + 1)
    assert [line for line in lines if float(line.split()[2]) > 2] == []
