"""Casts on the way into a target give the bits that PyTorch's give, or any NaN for a NaN."""

import functools
import itertools

import pytest
import torch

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


def load_through_rule(tensors, dtype, folder):
    torch.save(tensors, folder / "source.pt")
    policy = folder / "cast.yaml"
    policy.write_text(f"rules:\n  - cast: {{match: '*', to: {dtype_name(dtype)}}}\n")
    return load_tensors(folder / "source.pt", policy=policy)


@pytest.fixture(scope="module")
def floats_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("casts") / "floats.pt"
    torch.save({dtype_name(dtype): samples(dtype) for dtype in FLOATS}, path)
    return path


@pytest.mark.parametrize("target", FLOATS, ids=dtype_name)
def test_between_floating_types(floats_file, target):
    [loaded] = load_slices(floats_file, dtype=target)
    for source in FLOATS:
        assert_cast(loaded.tensors[dtype_name(source)], samples(source), target)
    assert set(loaded.report["cast"]) == {dtype_name(dtype) for dtype in FLOATS if dtype != target}
    for name, narrows in loaded.report["cast"].items():
        before, after = samples(getattr(torch, name)).double(), loaded.tensors[name].double()
        changes_a_value = not ((before == after) | (before.isnan() & after.isnan())).all()
        assert narrows == changes_a_value, name


@pytest.mark.parametrize("target", [torch.bfloat16, torch.float16, torch.float64], ids=dtype_name)
def test_strided_and_short_runs_are_cast_like_long_ones(tmp_path, target):
    values = samples(torch.float32)
    tensors = {f"run{n}": values[-n:].clone() for n in range(1, 40)}
    tensors["transposed"] = values[: 301 * 67].clone().reshape(301, 67).t()
    tensors["every_third"] = values[:9000].clone()[1::3]
    torch.save(tensors, tmp_path / "source.pt")
    for name, found in load_tensors(tmp_path / "source.pt", dtype=target).items():
        assert_cast(found, tensors.pop(name), target)
    assert not tensors


@pytest.mark.parametrize("target", INTEGERS + FLOATS, ids=dtype_name)
def test_from_integers_through_a_rule(tmp_path, target):
    sources = {dtype_name(dtype): samples(dtype) for dtype in INTEGERS}
    loaded = load_through_rule(sources, target, tmp_path)
    for name, source in sources.items():
        assert_cast(loaded[name], source, target)


@pytest.mark.parametrize("target", INTEGERS, ids=dtype_name)
def test_from_floats_to_integers_through_a_rule(tmp_path, target):
    def representable(values):
        # PyTorch leaves the rest to C++, where it is undefined.
        if target == torch.bool:
            return values
        whole, limits = values.double().trunc(), torch.iinfo(target)
        inside = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
        return values.view(SIGNED[values.dtype.itemsize])[inside].view(values.dtype)

    sources = {dtype_name(dtype): representable(samples(dtype)) for dtype in FLOATS}
    loaded = load_through_rule(sources, target, tmp_path)
    for name, source in sources.items():
        assert_cast(loaded[name], source, target)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(COMPLEX)), ids=str)
def test_between_complex_types(tmp_path, source, target):
    parts = samples(source.to_real())[-20_000:].clone()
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
