"""Casts on the way into a target give the bits that PyTorch's give, or any NaN for a NaN.

A value that the target cannot hold is an error, unless a rule says what becomes of it.
"""

import functools
import itertools

import pytest
import torch

import shardwright as sw
from harness import assert_bit_equal, bits, dtype_name, load_error, load_slices, load_tensors

FLOAT8 = [
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
    torch.float8_e5m3fnu,
]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, *FLOAT8]
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
INTEGERS = [torch.bool, *SIGNED.values(), torch.uint8, torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]


def random_bits(dtype, count):
    generator = torch.Generator().manual_seed(count)
    raw = torch.randint(256, [count * dtype.itemsize], dtype=torch.uint8, generator=generator)
    return raw.view(dtype)


def with_neighbours(values):
    as_integers = values.view(SIGNED[values.dtype.itemsize])
    return torch.cat([as_integers + step for step in (-1, 0, 1)]).view(values.dtype)


@functools.cache
def samples(dtype):
    """Every value of a narrow type. Of a wide one, random bits and the edges of narrower types."""
    if dtype == torch.bool:
        return torch.tensor([False, True] * 40)
    if dtype.itemsize <= 2:
        return torch.arange(1 << 8 * dtype.itemsize).to(SIGNED[dtype.itemsize]).view(dtype)
    if not dtype.is_floating_point:
        powers = 1 << torch.arange(8 * dtype.itemsize)
        # Halfway between two floats, where rounding twice differs from rounding once.
        ties = [powers + (powers >> digits) for digits in (8, 11, 24, 53)]
        edges = torch.cat([powers, -powers, *ties]).to(SIGNED[dtype.itemsize])
        return torch.cat([with_neighbours(edges), random_bits(edges.dtype, 5001)]).view(dtype)
    parts = [random_bits(dtype, 100_003)]
    for narrow in (other for other in FLOATS if other.itemsize < dtype.itemsize):
        exact = samples(narrow) if narrow.itemsize <= 2 else random_bits(narrow, 20_000)
        exact = exact.double()
        ladder = exact[exact.isfinite()].unique()
        # One rung more at each end gives the tie between the largest value and an overflow.
        ladder = torch.cat([2 * ladder[:1] - ladder[1], ladder, 2 * ladder[-1:] - ladder[-2]])
        ties = (ladder[:-1] + ladder[1:]) / 2
        parts.append(with_neighbours(torch.cat([exact, ladder, ties]).to(dtype)))
    return torch.cat(parts)


def has_infinity(dtype):
    return dtype in FLOATS and torch.tensor(torch.inf).to(dtype).double().isinf()


def fits(values, dtype):
    """Which values stay within the range of `dtype` when they are rounded."""
    if dtype == torch.bool:
        return torch.ones_like(values, dtype=torch.bool)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        if values.is_floating_point():
            whole = values.double().trunc()
            return (whole >= float(limits.min)) & (whole < float(limits.max + 1))
        return torch.tensor([limits.min <= value <= limits.max for value in values.tolist()])
    exact, result = values.double(), values.to(dtype).double()
    if has_infinity(dtype):
        return result.isfinite() | ~exact.isfinite()
    # PyTorch hides an overflow of these types behind their largest value, or a NaN.
    ladder = samples(dtype).double()
    ladder = ladder[ladder.isfinite()].unique()
    inside = result.isfinite() & (
        exact.abs()
        <= ladder[-1]
        + (ladder[-1] - ladder[-2]).item() * (1 if dtype == torch.float8_e8m0fnu else 0.5)
    )
    return exact.isnan() | (inside & ((exact >= 0) | (ladder[0] < 0)))


def pick(values, chosen):
    return values.view(SIGNED[values.dtype.itemsize])[chosen].view(values.dtype)


def fitting(source, target):
    return pick(samples(source), fits(samples(source), target))


def assert_cast(found, source, dtype):
    expected = source.to(dtype)
    assert (found.dtype, found.shape) == (dtype, source.shape)
    wrong = (bits(found) != bits(expected)).reshape(-1, dtype.itemsize).any(dim=1)
    if dtype.is_floating_point:
        wrong &= ~(found.double().isnan() & expected.double().isnan()).flatten()
    examples = [
        f"{source.flatten()[i].item()!r} gave {found.flatten()[i].item()!r}, "
        f"not {expected.flatten()[i].item()!r}"
        for i in wrong.nonzero()[:5, 0]
    ]
    assert not examples, f"{source.dtype} to {dtype}: {int(wrong.sum())} wrong: {examples}"


def load_through_rule(tensors, dtype, folder, overflow="error"):
    torch.save(tensors, folder / "source.pt")
    policy = folder / "cast.yaml"
    cast = f"{{match: '*', to: {dtype_name(dtype)}, overflow: {overflow}}}"
    policy.write_text(f"rules:\n  - cast: {cast}\n")
    return load_tensors(folder / "source.pt", policy=policy)


@pytest.mark.parametrize("target", FLOATS, ids=dtype_name)
def test_between_floating_types(tmp_path, target):
    sources = {dtype_name(dtype): fitting(dtype, target) for dtype in FLOATS}
    torch.save(sources, tmp_path / "floats.pt")
    [loaded] = load_slices(tmp_path / "floats.pt", dtype=target)
    for name, source in sources.items():
        assert_cast(loaded.tensors[name], source, target)
    assert set(loaded.report["cast"]) == {dtype_name(dtype) for dtype in FLOATS if dtype != target}
    for name, narrows in loaded.report["cast"].items():
        before = samples(getattr(torch, name))
        before, after = before.double(), before.to(target).double()
        changes_a_value = not ((before == after) | (before.isnan() & after.isnan())).all()
        assert narrows == changes_a_value, name


@pytest.mark.parametrize("target", [*filter(has_infinity, FLOATS), *INTEGERS], ids=dtype_name)
def test_a_rule_may_ask_for_pytorchs_overflow(tmp_path, target):
    kinds, overflow = (FLOATS + INTEGERS, "infinity") if target in FLOATS else (INTEGERS, "wrap")
    sources = {dtype_name(dtype): samples(dtype) for dtype in kinds}
    loaded = load_through_rule(sources, target, tmp_path, overflow)
    for name, source in sources.items():
        assert_cast(loaded[name], source, target)


@pytest.mark.parametrize("target", FLOATS + INTEGERS[1:], ids=dtype_name)
def test_a_rule_may_ask_for_the_nearest_value(tmp_path, target):
    sources = {dtype_name(dtype): samples(dtype) for dtype in FLOATS + INTEGERS}
    loaded = load_through_rule(sources, target, tmp_path, "saturate")
    if target in FLOATS:
        ladder = (
            samples(target).double()
            if target.itemsize <= 2
            else torch.tensor(
                [torch.finfo(target).min, torch.finfo(target).max], dtype=torch.float64
            )
        )
        least, most = (end.item() for end in ladder[ladder.isfinite()].aminmax())
    else:
        least, most = torch.iinfo(target).min, torch.iinfo(target).max
    for name, source in sources.items():
        inside = fits(source, target)
        assert_cast(pick(loaded[name], inside), pick(source, inside), target)
        signs = pick(source, ~inside).double().nan_to_num(0).sign().tolist()
        ends = {-1: least, 0: 0, 1: most}
        assert pick(loaded[name], ~inside).tolist() == [ends[sign] for sign in signs], name


@pytest.mark.parametrize("target", FLOATS + INTEGERS[1:], ids=dtype_name)
def test_the_first_value_outside_the_range_is_refused(tmp_path, target):
    policy = {"rules": [{"cast": {"match": "*", "to": dtype_name(target)}}]}
    generator = torch.Generator().manual_seed(0)
    for source in FLOATS + INTEGERS:
        outside = pick(samples(source), ~fits(samples(source), target))
        if len(outside) == 0:
            continue
        # The nearest on either side, the farthest, and a NaN if that is one of them.
        exact = outside.double()
        chosen = {
            int(exact.where(side, torch.inf).abs().argmin()) for side in (exact > 0, exact < 0)
        }
        for index in chosen | {int(exact.abs().argmax())}:
            # Anywhere in a run, since vector loops and their tails are separate code.
            run = torch.ones(333).to(source).view(SIGNED[source.itemsize])
            run[torch.randint(333, [], generator=generator)] = outside.view(run.dtype)[index]
            torch.save({"layer.w": run.view(source)}, tmp_path / "source.pt")
            with pytest.raises(
                sw.MismatchError, match=rf'"layer.w" .* {dtype_name(target)} cannot hold'
            ):
                sw.read(tmp_path / "source.pt", policy)


@pytest.mark.parametrize("target", [torch.bfloat16, torch.float16, torch.float64], ids=dtype_name)
def test_strided_and_short_runs_are_cast_like_long_ones(tmp_path, target):
    values = fitting(torch.float32, target)
    tensors = {f"run{n}": values[-n:].clone() for n in range(1, 40)}
    tensors["transposed"] = values[: 301 * 67].clone().reshape(301, 67).t()
    tensors["every_third"] = values[:9000].clone()[1::3]
    torch.save(tensors, tmp_path / "source.pt")
    for name, found in load_tensors(tmp_path / "source.pt", dtype=target).items():
        assert_cast(found, tensors.pop(name), target)
    assert not tensors


@pytest.mark.parametrize("target", INTEGERS + FLOATS, ids=dtype_name)
def test_from_integers_through_a_rule(tmp_path, target):
    sources = {dtype_name(dtype): fitting(dtype, target) for dtype in INTEGERS}
    loaded = load_through_rule(sources, target, tmp_path)
    for name, source in sources.items():
        assert_cast(loaded[name], source, target)


@pytest.mark.parametrize("target", INTEGERS, ids=dtype_name)
def test_from_floats_to_integers_through_a_rule(tmp_path, target):
    sources = {dtype_name(dtype): fitting(dtype, target) for dtype in FLOATS}
    loaded = load_through_rule(sources, target, tmp_path)
    for name, source in sources.items():
        assert_cast(loaded[name], source, target)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(COMPLEX)), ids=str)
def test_between_complex_types(tmp_path, source, target):
    parts = fitting(source.to_real(), target.to_real())[-20_000:].clone()
    loaded = load_through_rule({"z": parts.view(source)}, target, tmp_path)["z"]
    assert loaded.dtype == target
    assert_cast(torch.view_as_real(loaded).flatten(), parts, target.to_real())


def test_a_change_of_kind_needs_a_rule(tmp_path):
    saved = torch.tensor([1.5, -2.5])
    torch.save({"w": saved}, tmp_path / "source.pt")
    torch.save({"w": saved.int()}, tmp_path / "model.pt")
    message = load_error(tmp_path / "source.pt", like=tmp_path / "model.pt")
    assert "float32" in message
    assert "int32" in message
    assert_bit_equal(load_through_rule({"w": saved}, torch.int32, tmp_path)["w"], saved.int())
