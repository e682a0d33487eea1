"""Every mistake in a policy gives status 2 and its place. tests/sanitize runs this too."""

import copy
import json
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from programs import program, run

# A valid use of every rule and key, on the tensors of `source`.
RULES = [
    {"unwrap": None},
    {"strip_prefix": "e"},
    {"add_prefix": "model"},
    {"rename": {"from": "e.{n}.w", "to": "f.{n}.w"}},
    {"rename": [{"regex": "^a$", "to": "c"}]},
    {"renumber": {"match": "e.{n}.w", "add": 2}},
    {"renumber": {"match": "e.{n}.w", "to": "f.{n}.w", "add": 2}},
    {"drop": "a"},
    {"cast": {"match": "a", "to": "bfloat16", "overflow": "saturate", "scales": "ignore"}},
    {"dequantize": {"match": "q", "to": "bfloat16", "scheme": "fp8", "block": [2, 2]}},
    {"tie": {"from": "a", "to": "c", "if_missing": True}},
    {"tie": {"from": "a", "for_each": "e.{n}.w", "to": "e.{n}.a"}},
    {"expect": {"match": "a", "shape": [4, 4]}},
    {"expect": {"number": 2, "is": 2}},
    {"expect": {"text": "model_type", "is": ["a", "b"], "unless": "any_type"}},
    {"transpose": {"match": "a", "dims": [0, 1]}},
    {"permute": {"match": "a", "dims": [1, 0]}},
    {"reshape": {"match": "a", "to": [16], "from": [4, 4]}},
    {"rotary": {"match": "a", "heads": 2, "to": "halves"}},
    {"slice": {"match": "a", "dim": 1, "start": 1, "stop": 3}},
    {"pad": {"match": "a", "dim": 1, "to": 6, "with": "last"}},
    {"trim": {"match": "a", "dim": 1, "to": 2}},
    {"concat": {"from": ["a", "b"], "to": "c", "dim": 1, "groups": 2, "parts": [1, 1]}},
    {"split": {"from": "a", "to": ["c", "d"], "dim": 1, "groups": 2, "parts": [1, 1]}},
    {"stack": {"from": "e.{n}.w", "to": "e.w", "dim": 1}},
    {"unstack": {"from": "a", "to": "a.{n}", "dim": 1}},
    {"join": [{"match": "a", "dim": 1}]},
    {"include": "unwrap"},
    {"drop": "0.w", "under": "e", "optional": False, "only": "forward"},
]
KEYS = [
    {"select": "e"},
    {"let": {"heads": 2}},
    {"mesh": {"dp": 1}, "shard": [{"match": "a", "dim": 1, "parts": [1, 1]}]},
    {"wrappers": "exact", "per_rank": "keep", "missing": "warn", "unexpected": ["a"]},
    {"resize": ["a"], "keep": "b"},
]
POLICIES = [{"rules": [rule]} for rule in RULES] + KEYS


@pytest.fixture
def source(tmp_path):
    tensors = {name: np.ones([4, 4], "f4") for name in ("a", "b", "e.0.w", "e.1.w")}
    tensors |= {"q": np.ones([4, 4], ml_dtypes.float8_e4m3fn), "q_scale": np.ones([2, 2], "f4")}
    safetensors.numpy.save_file(tensors, tmp_path / "source.safetensors")
    return tmp_path / "source.safetensors"


def try_policy(source, policy, status):
    # The path is too long to be stored inside a std::string, so that freeing it twice is seen.
    path = source.with_name("a-policy-with-a-long-name.yaml")
    path.write_text(json.dumps(policy, indent=1))
    return run(program("shardwright"), "plan", source, "--policy", path, status=status).stderr


def places(node, path=()):
    """The path of every value below `node`."""
    children = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


def mistakes_in(policy):
    """Each differs from `policy` in one place: a misspelt key, or a value that cannot be right."""
    for *parents, key in places(policy):
        for kind in ("key", "type", "value"):
            parent = wrong = copy.deepcopy(policy)
            for step in parents:
                parent = parent[step]
            is_free_key = parents in (["let"], ["mesh"])
            if kind == "key" and isinstance(key, str) and not is_free_key:
                parent[key + "z"] = parent.pop(key)
            elif kind == "type":
                parent[key] = [[{"no": "such"}]]
            elif kind == "value" and isinstance(parent[key], int):
                parent[key] = "1.5"
            elif kind == "value" and isinstance(parent[key], str):
                parent[key] = "ends in a space "
            else:
                continue
            yield wrong


@pytest.mark.parametrize(
    "policy", POLICIES, ids=lambda policy: "-".join(policy.get("rules", [policy])[0])
)
def test_every_mistake_gives_its_place(source, policy):
    try_policy(source, policy, status=0)
    for wrong in mistakes_in(policy):
        assert re.search(r"long-name\.yaml:\d+", try_policy(source, wrong, status=2)), wrong


def test_no_rule_is_left_out(source):
    message = try_policy(source, {"rules": ["zzzzzzzzzzzz"]}, status=2)
    offered = re.search("the choices are (.*)", message)[1].split(", ")
    assert set(offered) == {next(iter(rule)) for rule in RULES}


@pytest.mark.parametrize(
    "rule",
    [
        {"cast": {"match": "a", "to": "bf16"}},
        {"cast": {"match": "a", "to": "int8", "overflow": "infinity"}},
        {"cast": {"match": "a", "to": "float16", "overflow": "wrap"}},
        {"cast": {"match": "a", "to": "complex64"}},
        {"cast": {"to": "float16"}},
        {"drop": "absent"},
        {"rename": {"from": "a", "to": "b"}},
        {"rename": {"regex": "(", "to": "b"}},
        {"transpose": {"match": "a", "dims": [0, 5]}},
        {"reshape": {"match": "a", "to": [15]}},
        {"rotary": {"match": "a", "heads": "unknown", "to": "halves"}},
        {"slice": {"match": "a", "start": 9}},
        {"split": {"from": "a", "to": ["c", "d", "f"]}},
        {"concat": {"from": ["a", "absent"], "to": "c"}},
        {"include": "absent.yaml"},
    ],
    ids=json.dumps,
)
def test_a_rule_that_cannot_apply_gives_its_place(source, rule):
    assert re.search(r"long-name\.yaml:\d+", try_policy(source, {"rules": [rule]}, status=2))


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ('"2"', 'the text "2"'),
        ("NaN", "NaN"),
        ("-Infinity", "-Infinity"),
        ("2.5", "2.5"),
        ("[2]", "a list"),
    ],
)
def test_a_config_value_that_is_no_integer_is_named_and_never_defaulted(source, value, said):
    source.with_name("config.json").write_text(f'{{"note": "a \\" NaN", "heads": {value}}}')
    for heads in ("heads", "heads or 1"):
        policy = {"rules": [{"rotary": {"match": "a", "heads": heads, "to": "halves"}}]}
        assert f"config.json has {said} for it" in try_policy(source, policy, status=2)


def test_null_in_a_config_asks_for_the_default(source):
    source.with_name("config.json").write_text('{"heads": null}')
    try_policy(source, {"rules": [{"expect": {"number": "heads or 7", "is": 7}}]}, status=0)
    policy = {"rules": [{"expect": {"number": "heads", "is": 7}}]}
    assert re.search(r"heads \(null in .*config.json\)", try_policy(source, policy, status=2))
