"""Conversions into a bucket that are killed as they upload, and then run again."""

import itertools
import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch

from faults.fixtures import in_bucket, shared_bucket  # noqa: F401
from faults.rules import ATTEMPTS, BROKEN, DENIED, aging, from_first
from harness import shardwright
from places.states import FORMATS
from programs import LOCAL_ONLY, TIMEOUT, program
from proxy import Hang, Proxy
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

STATE = make_state(56)
PART = 8 * MIB


class Conversion:
    def __init__(self, source, folder, proxy):
        self.source, self.folder, self.proxy = source, folder, proxy
        self.kind, self.shards = "torch", 1
        # A rank then has one part in flight, and reads 1 MiB at a time. By the time that it starts
        # a part, it has noted all but the one before.
        self.options = ["--memory", "16MiB", "--threads", 8]
        self.env = proxy.env | {"SHARDWRIGHT_RESUME_STEP": str(2 * MIB)}

    def arguments(self, destination=None):
        options = *options_for(self.kind, self.shards, largest="40MB"), *self.options, "--json"
        return ["convert", self.source, destination or self.folder.url(), *options]

    def die(self, part, cause=signal.SIGKILL, ranks=None):
        """As it starts to upload that many parts."""
        count, has_come = itertools.count(1), threading.Event()

        def rule(request):
            if request.operation != "UploadPart" or next(count) < part:
                return None
            has_come.set()
            return Hang() if cause == signal.SIGKILL else BROKEN

        self.proxy.rule = rule
        words = [*(["mpirun", "-n", ranks] if ranks else []), program("shardwright")]
        words = [str(word) for word in (*words, *self.arguments())]
        env = os.environ | LOCAL_ONLY | self.env
        with subprocess.Popen(words, env=env, stdin=subprocess.DEVNULL) as process:
            try:
                while not has_come.wait(0.05):
                    assert process.poll() is None
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
                for pid in children.read_text().split() if ranks else [process.pid]:
                    os.kill(int(pid), cause)
                self.proxy.rule = None
                assert process.wait(TIMEOUT) != 0
            finally:
                process.terminate()

    def finish(self, ranks=None):
        """Returns the number of parts that were kept, by the bytes that the server was spared."""
        self.proxy.clear()
        report = json.loads(shardwright(*self.arguments(), env=self.env, ranks=ranks).stdout)
        parts = [one for one in self.proxy.requests if one.operation == "UploadPart"]
        assert self.folder.open_uploads() == []
        assert [name for name in self.folder.names() if ".shardwright-" in name] == []
        with self.folder.copy() as root:
            whole = json.loads(shardwright(*self.arguments(root / "expected")).stdout)
            assert_as_uninterrupted(root / "out", root / "expected", self.kind)
        spared = whole["bytes_written"] - sum(part.bytes_up for part in parts)
        assert abs(report["bytes_resumed"] - spared) < MIB
        assert report["bytes_unverified"] == 0
        if spared > PART:
            assert report["bytes_read"] < whole["bytes_read"] - spared / 2
        return round(report["bytes_resumed"] / PART)

    def uploads(self):
        server, bucket = self.folder.server, self.folder.bucket
        found = [one for one in server.open_uploads(bucket) if self.folder.prefix in one.key]
        return [{"Bucket": bucket, "Key": one.key, "UploadId": one.id} for one in found]

    def lock(self):
        (name,) = [name for name in self.folder.names() if name.endswith(".lock")]
        return name


@pytest.fixture
def job(tmp_path, in_bucket):  # noqa: F811
    torch.save(STATE, tmp_path / "source.pt")
    with Proxy(in_bucket.server.endpoint) as proxy:
        yield Conversion(tmp_path / "source.pt", in_bucket, proxy)


@pytest.mark.parametrize("kind", FORMATS if IS_THOROUGH else ["torch", "hf"])
def test_each_format_goes_on_from_its_parts(job, kind):
    job.kind = kind
    job.die(part=3)
    job.die(part=3)
    assert job.finish() >= 2


ON_RANKS = [("hdf5", 1, 2, 3)]
if IS_THOROUGH:
    ON_RANKS += [
        (kind, shards, *ranks)
        for kind, shards in (("hdf5", 2), ("torch", 1), ("hf", 1), ("torch-sharded", 2), ("dcp", 2))
        for ranks in ((None, 3), (2, 2), (2, None))
    ]


@pytest.mark.parametrize(("kind", "shards", "before", "after"), ON_RANKS)
def test_it_goes_on_with_any_number_of_ranks(job, kind, shards, before, after):
    job.kind, job.shards = kind, shards
    job.die(part=5, ranks=before)
    assert job.finish(ranks=after) >= 1


@on_demand
def test_from_a_bucket_into_a_bucket(job):
    job.source = job.folder.sibling().upload(job.source, "source.pt")
    job.die(part=4)
    job.proxy.clear()
    report = json.loads(shardwright(*job.arguments(), env=job.env).stdout)
    assert job.proxy.bytes_down < report["bytes_written"] - PART
    assert report["bytes_unverified"] == 0
    shardwright("diff", job.source, job.folder.url(), env=job.env)


def test_another_host_goes_on_at_once_after_sigterm(job):
    job.die(part=4, cause=signal.SIGTERM)
    assert not [name for name in job.folder.names() if name.endswith(".lock")]
    assert job.finish() >= 2


@on_demand
def test_another_host_goes_on_once_the_lease_has_lapsed(job):
    job.die(part=4)
    job.folder.put(job.lock(), b"\nanother host")
    job.proxy.rule = aging(job.folder.server.endpoint, [job.folder.prefix + job.lock()], 119)
    assert job.finish() >= 2


def test_a_server_that_fails_for_long_costs_nothing(job):
    job.proxy.rule = from_first("UploadPart", BROKEN, spared=3)
    env = job.env | {"AWS_MAX_ATTEMPTS": str(ATTEMPTS)}
    assert "goes on from there" in shardwright(*job.arguments(), env=env, status=2).stderr
    job.proxy.rule = None
    assert job.finish() >= 2


def test_a_part_that_was_replaced_is_sent_again(job):
    job.kind = "hdf5"
    job.die(part=5)
    (upload,) = job.uploads()
    body = {"Body": bytes(PART), "ChecksumAlgorithm": "CRC32"}
    job.folder.server.client.upload_part(**upload, PartNumber=2, **body)
    assert job.finish() in (2, 3)


@pytest.mark.parametrize("loss", ["aborted", pytest.param("not listed", marks=on_demand), "source"])
def test_it_starts_afresh_and_leaves_no_upload_behind(job, loss):
    job.die(part=4)
    if loss == "aborted":
        job.folder.server.client.abort_multipart_upload(**job.uploads()[0])
    elif loss == "not listed":
        job.proxy.rule = lambda request: DENIED if request.operation == "ListParts" else None
    else:
        torch.save(make_state(56, seed=1), job.source)
    assert job.finish() == 0


def test_a_small_write_there_ends_the_uploads(job, tmp_path):
    job.kind = "hdf5"
    job.die(part=3, cause=signal.SIGTERM)
    assert job.uploads()
    torch.save({"small": torch.ones(3)}, job.source)
    assert job.finish() == 0


def test_damage_in_the_kept_part_of_a_source_is_found(job):
    job.kind = "safetensors"
    flip_byte(job.source, offset_in(job.source, STATE["tensor"]) + 1000)
    job.die(part=4)
    job.proxy.clear()
    assert "corrupt: the checksum" in shardwright(*job.arguments(), env=job.env, status=2).stderr
    assert "ListParts" in [request.operation for request in job.proxy.requests]
    assert job.folder.names() == job.folder.open_uploads() == []


@pytest.mark.parametrize("is_small", [True, False])
def test_damage_in_what_is_read_a_second_time_is_found(job, is_small):
    # The first run has verified the tensor that lies across the start of the second part. The
    # second reads only the rest of it, and with other bounds.
    across = torch.randn(MIB // 16 if is_small else 3 * MIB + 1)
    before = torch.randn(PART // 4 - len(across) // 2 if is_small else 1000)
    torch.save({"before": before, "across": across, "after": STATE["tensor"]}, job.source)
    # In this format each tensor starts a batch, so a small one is read in one go.
    job.kind = "npz"
    job.die(part=5)
    (upload,) = job.uploads()
    body = {"Body": bytes(PART), "ChecksumAlgorithm": "CRC32"}
    job.folder.server.client.upload_part(**upload, PartNumber=2, **body)
    inside = across.nbytes * 3 // 4 if is_small else PART
    flip_byte(job.source, offset_in(job.source, across) + inside)
    assert "corrupt: the checksum" in shardwright(*job.arguments(), env=job.env, status=2).stderr
