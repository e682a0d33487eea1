"""sw.profile_memory."""

import ctypes
import json
import mmap
import os
import subprocess
import sys
import tracemalloc

import numpy
import pytest
import torch

import shardwright as sw
from profiles import MIB, about, assert_planted_is_found, marks, only_rank_in, summary_in
from programs import ROOT, run


def filled(mebibytes):
    # Mapped, so that the allocator's free memory from earlier tests has no say in what is resident.
    return mmap.mmap(-1, mebibytes * MIB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


PLANTED = """
import json, mmap, sys, numpy, torch, shardwright as sw
MIB = 1 << 20
before = numpy.ones(500 * MIB, numpy.uint8)  # before
kept = []
with sw.profile_memory(sys.argv[1]) as profile:
    untouched = mmap.mmap(-1, 1024 * MIB)  # mapping
    for step in range(12):
        kept.append(numpy.ones(4 * MIB, numpy.uint8))  # leak
        if step == 1:
            torch.ones(200 * MIB, dtype=torch.uint8)  # spike
        profile.step()
    del before, untouched
print(json.dumps(vars(profile.result)))
"""


def test_a_spike_and_a_leak_are_named_and_nothing_else_is_blamed(tmp_path):
    # In a process of its own, since the heap that earlier tests leave changes what is resident.
    (script := tmp_path / "planted.py").write_text(PLANTED)
    result = json.loads(run(sys.executable, script, tmp_path / "report").stdout)
    assert result.items() <= assert_planted_is_found(tmp_path / "report").items()


def test_a_training_loop_that_saves_and_leaks_nothing_has_no_growth(tmp_path):
    data = torch.utils.data.TensorDataset(torch.randn(250, 4096))
    model = torch.nn.Linear(4096, 64)
    optimizer = torch.optim.Adam(model.parameters())
    checkpoints = sw.Checkpointer(tmp_path / "run", keep=1)
    with sw.profile_memory(tmp_path / "report") as profile:
        for epoch in range(5):
            for (batch,) in torch.utils.data.DataLoader(data, batch_size=32, shuffle=True):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()  # moments
                profile.step()
            checkpoints.async_save(epoch, {"model": model, "optimizer": optimizer}).result()
    assert (profile.result.steps, profile.result.growth_per_step) == (40, 0)
    assert marks(only_rank_in(tmp_path / "report"), "warm_up")["moments"] >= 2 * MIB


def test_the_example_that_keeps_its_workers_batches_is_diagnosed(tmp_path):
    run(sys.executable, ROOT / "launch/examples/leaky_loop.py", tmp_path)
    rank = only_rank_in(tmp_path / "memory")
    assert rank["growth_per_step"] == about(1)
    line = rank["lines"]["growth"][0]
    assert (line["code"], line["memory"]) == ("for images, labels in loader:", "shared memory")
    assert line["place"] in summary_in(tmp_path / "memory")["verdict"][1]
    assert "writing" in [phase["name"] for phase in rank["peak_by_phase"]]


@pytest.mark.parametrize("freed_before", [0, 200_000])
def test_small_python_objects_that_pile_up_are_growth(tmp_path, freed_before):
    # The few that stay keep Python from giving back the room of the others.
    kept = [bytes(400) + b"%d" % i for i in range(freed_before)][::1000]
    with sw.profile_memory(tmp_path) as profile:
        for step in range(16):
            kept.append([bytes(400) + b"%d" % i for i in range(step, step + 8000)])  # objects
            profile.step()
    rank = only_rank_in(tmp_path)
    # Each takes 448 bytes, and 8 in its list.
    assert marks(rank, "growth")["objects"] == about(8000 * 456 / MIB)
    assert rank["peak"] == about(16 * 8000 * 456 / MIB)


def test_small_python_objects_are_seen_after_tracemalloc_has_stopped(tmp_path):
    kept = [bytes(400) + b"%d" % i for i in range(200_000)][::1000]
    tracemalloc.start()
    with sw.profile_memory(tmp_path) as profile:
        tracemalloc.stop()
        for _ in range(16):
            kept.append([bytes(400) + b"%d" % i for i in range(8000)])
            profile.step()
    assert profile.result.growth_per_step == about(8000 * 456 / MIB)


def test_small_python_objects_that_are_replaced_are_no_growth(tmp_path):
    for steps in [5, 6, 8] * 5:
        with sw.profile_memory(tmp_path) as profile:
            for _ in range(steps):
                held = [bytes(400) + b"%d" % i for i in range(50_000)]
                profile.step()
            del held
        assert profile.result.growth_per_step == 0


PILE_OF_LISTS = """
import sys, tracemalloc, shardwright as sw
def peak_of_lists(before=lambda: None, inside=lambda: None):
    before()
    with sw.profile_memory(sys.argv[1]) as profile:
        inside()
        kept = [[] for _ in range(50_000)]
        for one in kept:
            one += [None] * 20
            one += [None] * 20
    return profile.result.peak / (sys.getsizeof(one) * len(kept))
print(peak_of_lists())
peak_of_lists(inside=tracemalloc.start)
assert tracemalloc.get_object_traceback(bytes(100) + b"x")
print(peak_of_lists(before=tracemalloc.stop))
peak_of_lists(before=tracemalloc.start, inside=tracemalloc.stop)
print(peak_of_lists())
"""


@pytest.mark.parametrize("allocator", ["pymalloc", "malloc"])
def test_objects_count_once_under_each_allocator_and_after_tracemalloc(tmp_path, allocator):
    result = run(sys.executable, "-c", PILE_OF_LISTS, tmp_path, env={"PYTHONMALLOC": allocator})
    assert list(map(float, result.stdout.split())) == pytest.approx([1.05] * 3, abs=0.1)


@pytest.mark.parametrize("steps_itself", [False, True])
def test_iterate_counts_the_loader_alone(steps_itself, tmp_path):
    def loader():
        for _ in range(8):
            yield numpy.ones(2 * MIB, numpy.uint8)  # loader

    kept = []
    with sw.profile_memory(tmp_path) as profile:
        for batch in profile.iterate(loader()):
            kept += [batch, filled(8)]
            if steps_itself:
                profile.step()
        for _ in profile.iterate([1, 2]):
            break
        kept.append(filled(4))
    assert (profile.result.steps, profile.result.peak) == (8, about(20))
    assert marks(only_rank_in(tmp_path), "growth") == {"loader": about(2)}


def test_a_decorated_function_is_named_as_it_is_and_its_exception_passes(tmp_path, capfd):
    def function():
        held = filled(6)
        raise KeyError(len(held))

    name = "<b>é漢😀\x1b[31m"
    filled_code = filled.__code__
    filled.__code__ = filled_code.replace(
        **{"co_qualname" if sys.version_info >= (3, 11) else "co_name": name}
    )
    profile = sw.profile_memory(tmp_path)
    try:
        with pytest.raises(KeyError):
            profile(function)()
    finally:
        filled.__code__ = filled_code
    rank = only_rank_in(tmp_path)
    assert (rank["ending"], profile.result.peak) == ("exception", about(6))
    assert rank["lines"]["peak"][0]["place"].startswith(name)
    assert r"<b>é漢😀\x1b[31m" in capfd.readouterr().err


def test_children_and_mapped_files_are_shown_apart(tmp_path):
    large_file = os.path.join(torch.__path__[0], "lib/libtorch_cpu.so")
    holds = "import sys; held = b'x' * (64 << 20); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", holds], **pipes) as child,
        open(large_file, "rb") as file,
        sw.profile_memory(tmp_path / "report") as profile,
    ):
        child.stdout.readline()
        mapped = mmap.mmap(file.fileno(), 96 * MIB, access=mmap.ACCESS_READ)
        mapped[:: mmap.PAGESIZE]
    assert profile.result.peak_children > 64 * MIB
    assert profile.result.peak_file_mapped == about(96)
    assert max(profile.result.peak_allocated, profile.result.peak_resident) < 8 * MIB


def test_a_forked_child_leaves_the_scope_quietly_and_may_open_its_own(tmp_path):
    with sw.profile_memory(tmp_path / "parent") as profile:
        child = os.fork()
        if child == 0:
            try:
                profile.step()
                profile.__exit__(None, None, None)
                with sw.profile_memory(tmp_path / "child"):
                    filled(16)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert not (tmp_path / "parent/index.html").exists()
    assert only_rank_in(tmp_path / "child")["peak"] == about(16)
    assert profile.result.peak < 4 * MIB


def test_a_library_that_is_loaded_inside_is_seen_and_restored_after(tmp_path):
    source = (
        "#include <stdlib.h>\n#include <string.h>\n"
        "void* take(void) { return memset(malloc(8 << 20), 1, 8 << 20); }  // library\n"
        "void* allocator(void) { return calloc; }\n"
    )
    (tmp_path / "late.c").write_text(source)
    run("cc", "-g", "-shared", "-fPIC", "-Wl,-z,now", "late.c", "-o", "late.so", cwd=tmp_path)
    with sw.profile_memory(tmp_path / "report") as profile:
        library = ctypes.CDLL(tmp_path / "late.so")
        library.allocator.restype = ctypes.c_void_p
        profile.step()
        library.take()
        inside = library.allocator()
    assert marks(only_rank_in(tmp_path / "report"), "peak")["library"] == about(8)
    assert inside != library.allocator() == ctypes.cast(library.calloc, ctypes.c_void_p).value


LIMITED = """
import mmap, pathlib, sys, time, shardwright as sw
MIB = 1 << 20
summary = pathlib.Path(sys.argv[1], "summary.json")
_, pages, of_files, *_ = map(int, pathlib.Path("/proc/self/statm").read_text().split())
with sw.profile_memory(summary.parent, limit=(pages - of_files) * mmap.PAGESIZE + 256 * MIB):
    with mmap.mmap(-1, 320 * MIB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        while not summary.exists():
            time.sleep(0.01)
        print(summary.read_text())
"""


def test_the_limit_writes_a_report_while_the_scope_is_open(tmp_path):
    # In a process of its own, since the limit also counts whatever children this one has.
    while_open = json.loads(run(sys.executable, "-c", LIMITED, tmp_path).stdout)
    assert while_open["ranks"][0]["ending"] == "limit"
    assert "limit of" in summary_in(tmp_path)["verdict"][2]


def test_the_totals_of_a_mocked_cuda_allocator_are_kept_for_each_step(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda gpu: step + gpu)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda gpu: 50)
    with sw.profile_memory(tmp_path) as profile:
        for step in range(3):  # noqa: B007
            profile.step()
    ends = only_rank_in(tmp_path)["step_ends"]
    totals = [(end["torch_cuda_allocated"], end["torch_cuda_reserved"]) for end in ends]
    assert totals == [(1, 100), (3, 100), (5, 100)]


def test_our_saves_and_loads_stay_within_their_bounds(tmp_path):
    state = {"w": torch.ones(64 * MIB // 4)}
    sw.save({"w": torch.ones(1)}, tmp_path / "imports")

    def peak_of(call):
        with sw.profile_memory(tmp_path / "report") as profile:
            call()
        return profile.result.peak_allocated

    small = {"memory": 4 * MIB}
    assert peak_of(lambda: sw.save(state, tmp_path / "a", sync=False, **small)) < 6 * MIB
    assert peak_of(lambda: sw.load(state, tmp_path / "a", **small)) < 6 * MIB
    assert 64 * MIB < peak_of(lambda: sw.read(tmp_path / "a")) < (64 + 34) * MIB


def test_misuse_is_refused_and_leaves_an_open_profile_whole(tmp_path):
    def generator():
        yield

    profile = sw.profile_memory(tmp_path)
    for misuse in (
        profile.step,
        lambda: profile.result,
        lambda: profile.iterate([]),
        lambda: profile(generator),
        lambda: sw.profile_memory(generator),
        lambda: sw.profile_memory(tmp_path, limit="1GiB"),
        sw.profile_memory("").__enter__,
        sw.profile_memory(tmp_path, limit=1).__enter__,
    ):
        with pytest.raises(sw.UsageError):
            misuse()
    with profile:
        with pytest.raises(sw.UsageError, match="one at a time"), sw.profile_memory(tmp_path):
            pass
        filled(4)
    assert profile.result.peak == about(4)
