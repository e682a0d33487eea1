"""Conversions onto a file system that are killed at exact points, and then run again."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from harness import shardwright
from megatron_names import WHOLE_MODEL
from places.place import behind_shim
from places.states import FORMATS
from programs import BUILD, TIMEOUT, program, run
from resuming import (
    IS_THOROUGH,
    MIB,
    assert_as_uninterrupted,
    flip_byte,
    make_state,
    offset_in,
    on_demand,
    options_for,
)
from web_server import WebServer, file_reply

STATE = make_state(16)
DYING = BUILD / "lib/libdying_write.so"
KILL = signal.SIGKILL


class Conversion:
    """One command, whose destination is alone in its folder."""

    def __init__(self, source, folder, kind="safetensors", *options, env=None, name="out"):
        assert DYING.exists(), "the loader only warns of a missing library"
        self.source, self.folder, self.kind, self.path = source, folder, kind, folder / name
        self.options = [*options_for(kind), "--memory", "2MiB", *options]
        self.env = {"SHARDWRIGHT_RESUME_STEP": str(MIB)} | (env or {})
        self.env["LD_PRELOAD"] = f"{DYING} {self.env.get('LD_PRELOAD', '')}"
        self.command = lambda path: ["convert", source, path]

    def arguments(self, *more):
        return [*self.command(self.path), *self.options, "--json", *more]

    def fated(self, after, cause, rank=0):
        cause = cause if isinstance(cause, str) else int(cause)
        settings = {"DYING_AFTER": int(after * MIB), "DYING_OF": cause, "DYING_RANK": rank}
        return self.env | {name: str(value) for name, value in settings.items()}

    def die(self, after, cause=KILL, *more, ranks=None, rank=0):
        """Once a rank has written so many MiB. Returns what the command says."""
        env = self.fated(after, cause, rank)
        result = shardwright(*self.arguments(*more), env=env, ranks=ranks, status=None)
        assert result.returncode != 0
        return result.stderr

    @contextmanager
    def frozen(self, after):
        """Gives a function that lets it run to its end, and returns its status and messages."""
        words = [str(word) for word in (program("shardwright"), *self.arguments())]
        env = os.environ | self.fated(after, signal.SIGSTOP)
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(words, env=env, text=True, **pipes) as process:

            def thaw():
                process.send_signal(signal.SIGCONT)
                said = process.communicate(timeout=TIMEOUT)[1]
                return process.returncode, said

            try:
                assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
                yield thaw
            finally:
                process.kill()

    def run(self, *more, **how):
        return json.loads(shardwright(*self.arguments(*more), env=self.env, **how).stdout)

    def refusal(self, *more, **how):
        return shardwright(*self.arguments(*more), env=self.env, status=2, **how).stderr

    def finish(self, *more, **how):
        """Runs it, and compares with a conversion that notes no progress. Returns the MiB kept."""
        report = self.run(*more, **how)
        assert self.hidden() == []
        self.whole = self.compare(*more)
        assert report["bytes_written"] == self.whole["bytes_written"]
        self.report = report
        return report["bytes_resumed"] / MIB

    def compare(self, *more):
        expected = self.folder.with_name("expected") / self.path.name
        shutil.rmtree(expected.parent, ignore_errors=True)
        whole = shardwright(*self.command(expected), *self.options, "--json", *more)
        assert_as_uninterrupted(self.path, expected, self.kind)
        return json.loads(whole.stdout)

    def hidden(self, pattern=""):
        return sorted(self.folder.rglob(f".shardwright-*{pattern}"))

    def records(self):
        (folder,) = self.hidden(".progress")
        return sorted(folder.iterdir())

    def data_files(self):
        files = [path for path in self.folder.rglob("*") if path.is_file()]
        return sorted(path for path in files if path.stat().st_size > MIB)

    def seem_elsewhere(self, silent_for):
        """As if the write were another host's, which last renewed its lease so long ago."""
        (lock,) = self.hidden(".lock")
        lock.write_text("another mount\nanother host")
        for record in self.records():
            os.utime(record, (time.time() - silent_for,) * 2)


@pytest.fixture
def source(tmp_path):
    torch.save(STATE, tmp_path / "source.pt")
    return tmp_path / "source.pt"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "folder"


def write_policy(folder, policy):
    (folder / "policy.yaml").write_text(json.dumps(policy))
    return "--policy", folder / "policy.yaml"


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_goes_on_after_two_kills(source, out, kind):
    job = Conversion(source, out, kind)
    job.die(4.5)
    job.die(3.5)
    assert not job.path.is_file()
    assert 6 <= job.finish() <= 8
    assert job.report["bytes_unverified"] == 0
    # A few batches are read again, to join the source's checksums across the kills.
    assert job.report["bytes_read"] < job.whole["bytes_read"] - 5 * MIB


def test_the_text_says_what_was_kept(source, out):
    job = Conversion(source, out)
    job.die(4.5)
    said = shardwright("convert", source, job.path, *job.options, env=job.env).stdout
    assert re.search(r"Kept \d\.\d+ MiB from an interrupted run", said), said


@pytest.mark.parametrize(
    ("kind", "before", "after", "read"),
    [
        ("hdf5", 2, 3, "auto"),
        ("torch", 2, None, "shared"),
        pytest.param("hf", 3, None, "shared", marks=on_demand),
        pytest.param("npz", None, 3, "auto", marks=on_demand),
        pytest.param("dcp", 2, 2, "shared", marks=on_demand),
    ],
)
def test_it_goes_on_with_any_number_of_ranks(source, out, kind, before, after, read):
    job = Conversion(source, out, kind, "--read", read)
    job.die(3.5, ranks=before, rank=(before or 1) - 1)
    assert job.finish(ranks=after) >= 2 * (before or 1)
    assert job.report["bytes_unverified"] == 0


@pytest.mark.parametrize("kind", FORMATS if IS_THOROUGH else ["hdf5", "torch"])
def test_kills_at_random_points_with_any_source(source, tmp_path, kind):
    dice = random.Random(kind)
    rules = [{"transpose": "tensor"}, {"cast": {"match": "layer*", "to": "float16"}}]
    policies = [{}, {"shard": [{"match": "tensor", "dim": 1}]}, {"rules": rules}]
    sources = [source]
    for other in ("hdf5", "dcp", "safetensors"):
        sources.append(tmp_path / other)
        shardwright("convert", source, sources[-1], *options_for(other, shards=3))
    cases = itertools.product(sources, policies[:1] if kind == "npy" else policies)
    for number, (given, policy) in enumerate(cases):
        if not IS_THOROUGH and number % 2 == (kind == "torch"):
            continue
        job = Conversion(given, tmp_path / str(number), kind, *write_policy(tmp_path, policy))
        job.options += ["--read", dice.choice(["auto", "shared"])]
        job.env["SHARDWRIGHT_RESUME_STEP"] = str(MIB // 2)
        some_ranks = [None, 2, 3] if IS_THOROUGH else [None]
        for ranks in dice.choices(some_ranks, k=2):
            after = dice.uniform(1.1, 3.5 / (ranks or 1))
            job.die(after, dice.choice([KILL, signal.SIGTERM]), ranks=ranks)
        assert job.finish(ranks=dice.choice(some_ranks)) > 0
        if given.name == "safetensors":
            assert job.report["bytes_unverified"] >= job.report["bytes_written"]
        else:
            assert job.report["bytes_unverified"] <= job.whole["bytes_unverified"]
        shutil.rmtree(job.folder)


@pytest.mark.parametrize("cause", [signal.SIGTERM, signal.SIGINT, "space"])
def test_a_signal_or_a_full_disk_keeps_the_work_for_any_host(source, out, cause):
    job = Conversion(source, out, "hf")
    said = job.die(6.5, cause)
    assert job.hidden(".lock") == []
    if cause == "space":
        assert "No space left" in said and "goes on from there" in said
    assert job.finish() >= 5


def test_nothing_is_kept_of_a_file_whose_sync_has_failed(source, out):
    job = Conversion(source, out)
    assert "cannot sync" in job.die(1, "sync")
    assert job.finish() == 0


def test_noting_progress_takes_no_sync(source, out):
    def syncs(step, name):
        job = Conversion(source, out / name, "hf", env={"SHARDWRIGHT_RESUME_STEP": step})
        return shardwright(*job.arguments(), env=job.env).stderr.count("fsync")

    out.mkdir()
    assert syncs(str(MIB), "noted") == syncs("", "small") > 0


def test_a_small_conversion_leaves_nothing_when_it_is_stopped(source, out):
    job = Conversion(source, out, env={"SHARDWRIGHT_RESUME_STEP": ""})
    job.die(8, signal.SIGTERM)
    assert not out.exists()


@pytest.mark.parametrize("kind", ["safetensors", "hdf5", "dcp"])
def test_a_changed_source_starts_afresh(source, tmp_path, out, kind):
    given = tmp_path / "given"
    shardwright("convert", source, given, *options_for(kind))
    job = Conversion(given, out, "hdf5")
    job.die(6.5)
    # One file of the source changes in place, and no index tells of that.
    file = given if given.is_file() else max(given.iterdir(), key=lambda one: one.stat().st_size)
    if kind == "safetensors":
        flip_byte(file, offset_in(file, STATE["first"]))
    else:
        os.utime(file, ns=(0, file.stat().st_mtime_ns + 1000))
    assert job.finish() == 0


def swapping(first, second):
    return {"rename": [{"from": first, "to": second}, {"from": second, "to": first}]}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], [swapping("layer0", "layer1")]),
        # The files are laid out alike, and only the bytes differ.
        ([], [{"cast": {"match": "first", "to": to}} for to in ("bfloat16", "float32")]),
        (
            [{"reshape": {"match": "first", "to": [1031, -1]}}],
            [{"transpose": "first"}],
        ),
    ],
)
def test_a_changed_policy_starts_afresh(source, tmp_path, out, before, after):
    job = Conversion(source, out)
    job.die(6.5, KILL, *write_policy(tmp_path, {"rules": before}))
    assert job.finish(*write_policy(tmp_path, {"rules": after})) == 0


def test_a_changed_number_of_the_config_starts_afresh(tmp_path, out):
    model = tmp_path / "model"
    model.mkdir()
    save_file({"weight": torch.randn(2048, 1024)}, model / "model.safetensors")
    shapes = {"match": "weight", "to": ["heads", -1]}, {"match": "weight", "to": [2048, -1]}
    rules = [{"reshape": shapes[0]}, {"transpose": "weight"}, {"reshape": shapes[1]}]
    job = Conversion(model, out, "safetensors", *write_policy(tmp_path, {"rules": rules}))
    for second, is_kept in ((2, True), (4, False)):
        (model / "config.json").write_text('{"heads": 2}')
        job.die(4.5)
        (model / "config.json").write_text(f'{{"heads": {second}}}')
        assert (job.finish() > 0) == is_kept
        job.path.unlink()


@pytest.mark.parametrize("before", [["--no-verify"], ["--dtype", "float16"], ["--shards", 3]])
def test_changed_options_start_afresh(source, out, before):
    job = Conversion(source, out, "hdf5")
    usual = job.options
    job.options = ["--to", "hdf5", "--memory", "2MiB", *before]
    job.options += [] if "--shards" in before else ["--shards", 2]
    job.die(4.5)
    job.options = usual
    assert job.finish() == 0


@pytest.mark.parametrize("is_dated", [True, False])
def test_a_web_source_must_say_its_version(source, out, is_dated):
    content, headers = source.read_bytes(), {"ETag": '"one"'} if is_dated else {}
    with WebServer(lambda visit: file_reply(visit, content, headers)) as server:
        job = Conversion(f"{server.url}/{source.name}?secret=sesame", out)
        job.die(6.5)
        for record in job.records() if is_dated else []:
            assert b"sesame" not in record.read_bytes()
        assert (job.finish() > 0) == is_dated


def zero(path, begin, end):
    with path.open("r+b") as file:
        file.seek(begin)
        file.write(bytes(end - begin))


# What each does to a conversion that has noted 7 to 8 MiB, and the MiB that are still good then.
DAMAGE = {
    "a bit of the payload": (lambda job: flip_byte(job.data_files()[0], 3 * MIB), 6, 7.9),
    "pages never written": (lambda job: zero(job.data_files()[0], MIB, 5 * MIB), 1, 4),
    "a header": (lambda job: flip_byte(job.data_files()[0], 20), 7, 8.1),
    "a truncated file": (lambda job: os.truncate(job.data_files()[0], 2 * MIB), 0, 2),
    "a lost file": (lambda job: job.data_files()[0].unlink(), 0, 0.1),
    "a lost lock": (lambda job: job.hidden(".lock")[0].unlink(), 7, 8.1),
    "an empty lock": (lambda job: os.truncate(job.hidden(".lock")[0], 0), 7, 8.1),
    "an empty record": (lambda job: os.truncate(job.records()[-1], 0), 6, 7.1),
    "a lost record": (lambda job: job.records()[4].unlink(), 3, 4),
    "a bit of a record": (lambda job: flip_byte(job.records()[4], 12), 3, 4),
    "a lost label": (lambda job: job.records()[0].unlink(), 0, 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["torch", "hdf5"])
def test_what_a_crash_has_damaged_is_written_again(source, out, kind, damage):
    job = Conversion(source, out, kind)
    job.options = ["--to", kind, "--memory", "2MiB"]
    job.die(8.4)
    harm, least, most = DAMAGE[damage]
    harm(job)
    assert least <= job.finish() <= most
    assert job.report["bytes_unverified"] == 0


def test_all_but_the_payload_is_written_again(source, out):
    job = Conversion(source, out, "h5")
    job.die(8.4)
    (file,) = job.data_files()
    with file.open("r+b") as opened:
        opened.write(b"\xff" * offset_in(file, STATE["first"]))
    assert job.finish() >= 7


@pytest.mark.parametrize(
    ("ranks", "read", "is_mended"),
    [
        (None, "auto", False),
        (None, "auto", True),
        pytest.param(2, "shared", True, marks=on_demand),
        pytest.param(2, "shared", False, marks=on_demand),
    ],
)
def test_damage_in_the_kept_part_of_a_source_is_found(source, out, ranks, read, is_mended):
    # The checksum of this tensor ends far beyond the kill. If the source is mended unseen, it was
    # the reading that went wrong, and the kept bytes are still not to be trusted.
    offset = offset_in(source, STATE["tensor"]) + 1000
    flip_byte(source, offset)
    job = Conversion(source, out, "safetensors", "--read", read, env={"DYING_HIDES_CTIME": "1"})
    job.die(4.4, ranks=ranks)
    assert len(job.records()) > 3
    if is_mended:
        flip_byte(source, offset)
    assert "corrupt: the checksum" in job.refusal(ranks=ranks)
    assert os.listdir(out) == []


def test_the_old_checkpoint_stays_whole_and_a_refusal_costs_nothing(source, tmp_path, out):
    torch.save({"old": torch.ones(3)}, tmp_path / "old.pt")
    for kind in ("hdf5", "dcp", "torch"):
        job = Conversion(source, out / kind, kind)
        shardwright("convert", tmp_path / "old.pt", job.path, "--to", kind)
        job.die(6.5, KILL, "--overwrite")
        shardwright("diff", tmp_path / "old.pt", job.path)
        assert "goes on" not in job.refusal()
        assert job.run("--overwrite")["bytes_resumed"] >= 5 * MIB
        assert job.hidden() == []
        shardwright("diff", source, job.path)


@pytest.mark.parametrize(("first", "second"), [("hdf5", "dcp"), ("hf", "hdf5"), ("h5", "h5")])
@pytest.mark.parametrize("step", ["", str(MIB)])
def test_another_write_to_the_destination_clears_what_was_kept(
    source, tmp_path, out, first, second, step
):
    Conversion(source, out, first).die(6.5, signal.SIGTERM)
    torch.save(make_state(2, seed=1), tmp_path / "other.pt")
    other = Conversion(tmp_path / "other.pt", out, second, env={"SHARDWRIGHT_RESUME_STEP": step})
    assert other.finish() == 0


def test_a_write_beside_it_clears_it_only_after_a_week(source, out):
    job = Conversion(source, out)
    job.die(6.5)
    Conversion(source, out, name="neighbour").run()
    assert job.finish() >= 5
    job.die(6.5, KILL, "--overwrite")
    for record in job.records():
        os.utime(record, (time.time() - 8 * 24 * 3600,) * 2)
    Conversion(source, out, name="later").run()
    assert sorted(os.listdir(out)) == ["later", "neighbour", "out"]


@pytest.mark.parametrize("kind", ["hdf5", "torch"])
def test_a_running_conversion_is_not_taken_over(source, out, kind):
    job = Conversion(source, out, kind, "--overwrite")
    with job.frozen(6.5) as thaw:
        assert job.run()["bytes_resumed"] == 0
        assert thaw()[0] == 0
    assert job.hidden() == []
    job.compare()


@pytest.mark.parametrize("system", ["nfs", "lustre", "beegfs", "smb", "gcsfuse", "mountpoint"])
def test_network_file_systems(source, tmp_path, system):
    place = behind_shim(system, tmp_path)
    job = Conversion(source, tmp_path / "mount", "hf", env=place.settings)
    job.die(6.5)
    # There a file cannot be opened for writing a second time.
    assert (job.finish() >= 5) == (system != "mountpoint")


@pytest.mark.parametrize("kind", ["torch", "hdf5"] if IS_THOROUGH else ["hdf5"])
def test_hosts_that_cannot_share_a_file(source, tmp_path, kind):
    if run("unshare", "--mount", "true", status=None).returncode != 0:
        pytest.skip("cannot make a mount namespace here")
    job = Conversion(
        source, tmp_path / "mount", kind, env=behind_shim("gcsfuse", tmp_path).settings
    )
    # Each rank takes the mount for its own, since it has a kernel of another name.
    script = 'id=$0$OMPI_COMM_WORLD_RANK; echo $id >$id; mount --bind $id $1 && shift && exec "$@"'
    apart = "unshare", "--mount", "sh", "-c", script, tmp_path / "kernel"
    words = *apart, "/proc/sys/kernel/random/boot_id", program("shardwright"), *job.arguments()
    assert run(*words, ranks=2, env=job.fated(4.5, KILL), status=None).returncode != 0
    assert json.loads(run(*words, ranks=2, env=job.env).stdout)["bytes_resumed"] >= 3 * MIB
    assert job.hidden() == []
    job.compare()


@pytest.fixture
def on_nfs(source, tmp_path):
    settings = behind_shim("nfs", tmp_path).settings
    return Conversion(source, tmp_path / "mount", "hdf5", "--overwrite", env=settings)


def test_it_waits_for_the_lease_of_a_host_that_has_crashed(on_nfs):
    on_nfs.die(6.5)
    on_nfs.seem_elsewhere(silent_for=120)
    assert on_nfs.finish() >= 5


def test_it_leaves_alone_a_host_that_renews_its_lease(on_nfs):
    with on_nfs.frozen(6.5) as thaw:
        on_nfs.seem_elsewhere(silent_for=60)
        words = [str(word) for word in (program("shardwright"), *on_nfs.arguments())]
        lease, env = on_nfs.records()[0], os.environ | on_nfs.env
        with subprocess.Popen(words, env=env, stdout=subprocess.PIPE) as second:
            for later in itertools.count(0, 5):
                if second.poll() is not None:
                    break
                os.utime(lease, (time.time() + later,) * 2)
                time.sleep(0.1)
            assert json.load(second.stdout)["bytes_resumed"] == 0
        assert thaw()[0] == 0
    on_nfs.compare()


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_host_that_only_seemed_dead_harms_nothing(on_nfs, is_finished):
    with on_nfs.frozen(6.5) as thaw:
        on_nfs.seem_elsewhere(silent_for=200)
        if is_finished:
            assert on_nfs.run()["bytes_resumed"] >= 5 * MIB
        else:
            on_nfs.die(3.5)
        status, said = thaw()
    assert status == 2 and "another has taken it over" in said
    if is_finished:
        on_nfs.compare()
    else:
        assert on_nfs.finish() >= 7


@on_demand
def test_with_no_setting_it_goes_by_the_clock(tmp_path, out):
    torch.save(make_state(300), tmp_path / "large.pt")
    settings = {"SHARDWRIGHT_RESUME_STEP": "", "DYING_PAUSE": "2"}
    job = Conversion(tmp_path / "large.pt", out, "torch", "--threads", 1, env=settings)
    job.die(200)
    assert job.finish() > 0


def megatron_state():
    large = "embedding.word_embeddings.weight", "decoder.layers.0.mlp.linear_fc2.weight"
    return {name: torch.randn([2048, 1024] if name in large else [4]) for name in WHOLE_MODEL}


def test_megatron_goes_on(tmp_path, out):
    torch.save(megatron_state(), tmp_path / "model.pt")
    job = Conversion(tmp_path / "model.pt", out, "megatron")
    job.die(6.5)
    assert job.run()["bytes_resumed"] >= 5 * MIB
    shardwright("convert", job.source, tmp_path / "whole", *job.options)
    found, expected = (
        {file.relative_to(root): file.read_bytes() for file in root.rglob("*") if file.is_file()}
        for root in (job.path, tmp_path / "whole")
    )
    assert found == expected
    assert job.hidden() == []


@pytest.mark.parametrize(
    ("first", "second"), [("megatron", "hf"), ("megatron", "hdf5"), ("hdf5", "megatron")]
)
def test_megatron_and_other_formats_clear_what_each_other_left(tmp_path, out, first, second):
    torch.save(megatron_state(), tmp_path / "model.pt")
    Conversion(tmp_path / "model.pt", out, first).die(6.5)
    job = Conversion(tmp_path / "model.pt", out, second)
    assert job.run()["bytes_resumed"] == 0
    assert job.hidden() == []
    assert (job.path / "release").exists() == (second == "megatron")
    assert sum(file.stat().st_size for file in job.data_files()) < 17 * MIB


def write_adapter(folder, seed=0, alpha=8):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": alpha, "target_modules": ["linear"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    if seed is not None:
        dice, name = torch.Generator().manual_seed(seed), "base_model.model.linear.lora_{}.weight"
        shapes = {"A": (4, 1024), "B": (3072, 4)}
        pair = {name.format(x): torch.randn(shape, generator=dice) for x, shape in shapes.items()}
        save_file(pair, folder / "adapter_model.safetensors")


@pytest.mark.parametrize("change", [None, {"seed": 1}, {"seed": None, "alpha": 16}])
def test_a_merge_goes_on_only_with_the_same_adapter(tmp_path, out, change):
    torch.save({"linear.weight": torch.randn(3072, 1024)}, tmp_path / "base.pt")
    write_adapter(tmp_path / "adapter")
    job = Conversion(tmp_path / "base.pt", out, "torch", "--adapter", tmp_path / "adapter")
    job.die(6.5)
    if change:
        write_adapter(tmp_path / "adapter", **change)
    assert (job.finish() >= 5) if change is None else (job.finish() == 0)


@pytest.mark.parametrize("change", [None, "weights", "order", "source", "damage"])
def test_an_average_goes_on_only_with_the_same_terms(tmp_path, out, change):
    first, second = tmp_path / "first.pt", tmp_path / "second.pt"
    tensors = torch.randn(2, 3072, 1024)
    for path, tensor in zip((first, second), tensors, strict=True):
        torch.save({"weight": tensor.clone()}, path)
    if change == "damage":
        flip_byte(first, offset_in(first, tensors[0]) + 1000)
    job = Conversion(first, out)
    job.command = lambda path: ["average", path, first, second, "--weights", 1, 3]
    job.die(6.5)
    if change == "weights":
        job.command = lambda path: ["average", path, first, second, "--weights", 3, 1]
    elif change == "order":
        job.command = lambda path: ["average", path, second, first, "--weights", 1, 3]
    elif change == "source":
        torch.save({"weight": -tensors[0]}, first)
    if change == "damage":
        assert "corrupt: the checksum" in job.refusal()
    else:
        assert (job.finish() >= 5) if change is None else (job.finish() == 0)


def test_a_file_that_is_read_only_to_compare_ties_is_no_obstacle(tmp_path, out):
    weight = torch.randn(3072, 1024)
    torch.save({"a": weight, "b": weight.clone()}, tmp_path / "copies.pt")
    given, whole = tmp_path / "given", {"shard": [{"match": "*", "replicate": True}]}
    how = "--to", "dcp", "--shards", 2, *write_policy(tmp_path, whole)
    shardwright("convert", tmp_path / "copies.pt", given, *how)
    tie = {"rules": [{"tie": {"from": "a", "to": "b"}}]}
    job = Conversion(given, out, "torch", *write_policy(tmp_path, tie))
    job.die(6.5)
    assert job.finish() >= 5


@on_demand
def test_legs_leave_no_byte_unverified(tmp_path, out):
    # Each shard takes a pass over the record, and the legs cut each pass at other places.
    np.savez(tmp_path / "source.npz", w=torch.randn(907, 601).numpy())
    columns = write_policy(tmp_path, {"shard": [{"match": "w", "dim": 1}]})
    job = Conversion(tmp_path / "source.npz", out, env={"SHARDWRIGHT_RESUME_STEP": "4096"})
    job.options = [*columns, "--shards", 4, "--read", "shared", "--memory", "1MiB"]
    assert job.run(ranks=2)["bytes_unverified"] == 0
