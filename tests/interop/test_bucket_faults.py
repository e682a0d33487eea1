"""Saves to a bucket whose requests fail or race, and saves of awkward names and sizes."""

import io
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from faults import orders
from faults.campaign import TWO_PARTS, WHOLE, Campaign, Save, SaveOverRuin, problems_of
from faults.crew import ProductError
from faults.folder import Folder
from faults.rules import DENIED, aging, bad_weather, from_first
from harness import refusal, shardwright
from native_reader import Checkpoint
from places.owners import read_as_owner
from places.states import LARGE, RACED, SMALL, seed_of
from places.team import Team
from programs import program, run, wait_until
from proxy import SLOW_DOWN, STRIP_PRECONDITIONS, Answer, CutShort, Hang, LoseAnswer, Proxy, Reset

pytest_plugins = ["faults.fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

PART = 8 << 20
SAVES = [
    Save(kind, ranks, overwrites)
    for kind, counts in {
        "torch": (1, 2),
        "hdf5": (3, 1),
        "dcp": (1, 2),
        "hf": (2, 1),
        "torch-sharded": (2, 2),
    }.items()
    for overwrites, ranks in zip((False, True), counts, strict=True)
] + [SaveOverRuin("hf", 1, True)]


@pytest.mark.parametrize("scene", SAVES, ids=str)
def test_whichever_request_fails_the_old_or_the_new_checkpoint_is_whole(crew, in_bucket, scene):
    assert problems_of(crew, in_bucket, scene) == []


@pytest.mark.parametrize("operation", ["CreateMultipartUpload", "CompleteMultipartUpload"])
def test_a_request_that_libcurl_repeats_by_itself_does_no_harm(crew, in_bucket, operation):
    """It does so when a connection that it has used before is reset."""
    campaign = Campaign(crew, in_bucket, Save("safetensors", 1, overwrites=False))
    [number] = [one.number for one in campaign.requests if one.operation == operation]
    assert campaign.trial("answer lost", number) is None


@pytest.mark.parametrize("kind", ["torch", "safetensors", "hdf5", "dcp", "hf", "torch-sharded"])
def test_saves_and_loads_are_exact_when_a_tenth_of_the_requests_fail(crew, in_bucket, kind):
    shapes = TWO_PARTS if kind in ("torch", "safetensors") else SMALL
    with Proxy(in_bucket.server.endpoint, bad_weather(kind)) as proxy:
        job = crew.job(proxy.env, 3)
        for seed in range(1, 21 if WHOLE else 4):
            job(Team.save, seed, in_bucket.url(), kind, shapes, overwrite=True)
            assert job(Team.load, in_bucket.url(), kind, shapes) == seed
            assert in_bucket.only_seed(kind, shapes) == seed
    assert sum(request.action is not None for request in proxy.requests) >= 3


@pytest.mark.parametrize("kind", RACED)
def test_racing_writers_never_mix_where_preconditions_are_ignored(crew, in_bucket, kind):
    with Proxy(in_bucket.server.endpoint, lambda request: STRIP_PRECONDITIONS) as proxy:
        jobs = {seed: crew.job(proxy.env, seed, first=seed - 1) for seed in (1, 2)}
        for _ in range(10 if WHOLE else 1):
            in_bucket.clear()
            for overwrite in (False, True):
                winners, base = [], 10 * overwrite
                for seed, job in jobs.items():
                    job.start(Team.save, base + seed, in_bucket.url(), kind, overwrite=overwrite)
                for seed, job in jobs.items():
                    try:
                        job.finish()
                        winners.append(base + seed)
                    except ProductError as error:
                        assert "overwrite" in str(error)
                # Without `overwrite`, a second success would mean that the first one is lost.
                assert len(winners) == (2 if overwrite else 1)
            assert in_bucket.only_seed(kind) in winners


@pytest.mark.parametrize("kind", ["torch", "hf", "run"])
def test_another_hosts_write_is_spared_until_its_lease_is_over(crew, in_bucket, kind):
    endpoint = in_bucket.server.endpoint

    def save(rule, number):
        with Proxy(endpoint) as proxy:
            job = crew.job(proxy.env)
            if kind == "run":
                job(orders.open_run, in_bucket.url(""), resume=False)
            proxy.rule = rule
            if kind == "run":
                return job.error_of(orders.save_step, number)
            return job.error_of(Team.save, number, in_bucket.url(), kind, overwrite=True)

    assert save(from_first("UploadPart", DENIED), 1)
    left, uploads = in_bucket.names(), in_bucket.open_uploads()
    locks = [name for name in left if name.endswith(".lock") or name.startswith(".saving-")]
    assert locks and uploads
    for name in locks:
        mount, _ = in_bucket.get(name).split(b"\n")
        in_bucket.put(name, mount + b"\n0123456789abcdef-1-1-1")
    keys = [in_bucket.prefix + name for name in left]

    assert save(aging(endpoint, keys, 90), 2) is None
    assert set(left) <= set(in_bucket.names())
    assert in_bucket.open_uploads() == uploads
    assert save(aging(endpoint, keys, 125), 3) is None
    assert [name for name in in_bucket.names() if "/." in f"/{name}"] == []
    assert in_bucket.open_uploads() == []


def test_another_hosts_claim_holds_a_save_up_until_its_lease_is_over(crew, in_bucket):
    claim = f"out/.shardwright-{0:016x}.claim-0123456789abcdef-1-1-1"
    in_bucket.put(claim, b"A claim")
    endpoint, keys = in_bucket.server.endpoint, [in_bucket.prefix + claim]
    with Proxy(endpoint, aging(endpoint, keys, 60)) as proxy:
        job = crew.job(proxy.env)
        job.start(Team.save, 1, in_bucket.url(), "dcp")

        def claims():
            return sum(".claim-" in one.key and one.method == "PUT" for one in proxy.requests)

        wait_until(lambda: claims() >= 4, "the save does not try again", timeout=20)
        meanwhile = in_bucket.names()
        proxy.rule = aging(endpoint, keys, 125)
        job.finish()
    assert claim in meanwhile and "out/.metadata" not in meanwhile
    assert in_bucket.only_seed("dcp") == 1


HANGS = [
    ("load", "GetObject", Hang()),
    ("convert", "UploadPart", Hang()),
    *[
        ("load", "GetObject", CutShort(0, Hang())),
        ("convert", "CreateMultipartUpload", Hang()),
        ("convert", "CompleteMultipartUpload", Hang()),
        ("convert", "PutObject", LoseAnswer(Hang())),
    ]
    * WHOLE,
]


@pytest.mark.parametrize(("command", "operation", "hang"), HANGS, ids=str)
def test_a_server_that_hangs_fails_the_job_in_time(in_bucket, tmp_path, command, operation, hang):
    torch.save({"tensor": torch.ones(1000)}, tmp_path / "a.pt")
    url, timeout = in_bucket.url("a.pt"), 2
    paths = [in_bucket.upload(tmp_path / "a.pt", "a.pt")]
    if command == "convert":
        paths = [tmp_path / "a.pt", url, "--overwrite"]
    with Proxy(in_bucket.server.endpoint, from_first(operation, hang)) as proxy:
        message = refusal(command, *paths, "--timeout", timeout, env=proxy.env)
        took = time.monotonic() - next(one.time for one in proxy.requests if one.action)
    assert in_bucket.url("") in message
    # The allowance is for a busy machine.
    assert took < timeout + 2, message


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (DENIED, ["HTTP 403", "AccessDenied", "credentials do not allow"]),
        (Answer(403, "RequestTimeTooSkewed"), ["HTTP 403", "clock"]),
        (SLOW_DOWN, ["HTTP 503", "SlowDown", "tried again"]),
        (Answer(502, body=b"<html>Bad gateway</html>"), ["HTTP 502", "may be down"]),
        (Answer(200), ["HTTP 200", "InternalError"]),
        (Reset(), ["127.0.0.1", "may be down"]),
    ],
    ids=["denied", "skewed", "slow", "gateway", "error in 200", "reset"],
)
@pytest.mark.parametrize("operation", ["UploadPart", "CompleteMultipartUpload", "GetObject"])
def test_a_lasting_error_names_the_url_the_status_and_the_cause(
    crew, in_bucket, operation, fault, words
):
    url = in_bucket.url()
    crew.job(in_bucket.env)(Team.save, 1, url, "torch")
    with Proxy(in_bucket.server.endpoint, from_first(operation, fault)) as proxy:
        job = crew.job(proxy.env, 2, attempts=1)
        if operation == "GetObject":
            error = job.error_of(Team.load, url)
        else:
            error = job.error_of(Team.save, 2, url, "torch", overwrite=True)
    assert [word for word in ["IoError", url, *words] if word not in str(error)] == [], error


NAMES = ["a b+c%20d%", "q?x=1&y=2#z", "naïve 模型 🙂", 'it\'s "so" <a>&amp;', "a*b[0]{1},;:@$~\\^"]


@pytest.mark.parametrize("name", NAMES)
def test_a_key_is_text_whatever_its_characters(crew, in_bucket, name):
    folder = Folder(in_bucket.server, in_bucket.bucket, f"{in_bucket.prefix}{name}/")
    job = crew.job(folder.env, 2)
    # Replacing an hf folder copies its files, and a save that is cut off leaves uploads to list.
    for kind in ("torch", "hf"):
        job(Team.save, 1, folder.url(name), kind)
        with Proxy(folder.server.endpoint, from_first("UploadPart", DENIED)) as proxy:
            assert crew.job(proxy.env).error_of(
                Team.save, 2, folder.url(name), kind, overwrite=True
            )
        assert folder.open_uploads()
        job(Team.save, 3, folder.url(name), kind, overwrite=True)
        assert folder.only_seed(kind, name=name) == 3
        assert job(Team.load, folder.url(name)) == 3
        folder.clear()
    assert in_bucket.names() == []


@pytest.mark.parametrize("spell", [lambda url: url + "/", Path], ids=["slash", "pathlib"])
def test_other_spellings_of_a_url_mean_the_same_folder(crew, in_bucket, spell):
    job = crew.job(in_bucket.env, 2)
    job(Team.save, 1, spell(in_bucket.url()), "dcp")
    assert in_bucket.only_seed("dcp") == 1
    assert job(Team.load, spell(in_bucket.url())) == 1


@pytest.mark.parametrize("kind", ["hdf5", "hf"])
def test_a_whole_bucket_can_be_the_checkpoint(crew, in_bucket, kind):
    root = Folder(in_bucket.server, in_bucket.server.new_bucket(), "")
    job, url = crew.job(root.env, 2), f"s3://{root.bucket}"
    job(Team.save, 1, url, kind)
    assert "overwrite" in job.error_of(Team.save, 2, url, kind)
    job(Team.save, 3, url + "/", kind, overwrite=True)
    assert root.only_seed(kind, name="") == 3
    assert job(Team.load, url) == 3


def test_a_whole_bucket_cannot_be_a_file(crew, in_bucket):
    root = Folder(in_bucket.server, in_bucket.server.new_bucket(), "")
    error = crew.job(root.env).error_of(Team.save, 1, f"s3://{root.bucket}", "torch")
    assert root.bucket in str(error)
    assert (root.names(), root.open_uploads()) == ([], [])


@pytest.mark.parametrize("kind", ["torch", "safetensors", "npz", "h5", "hdf5", "dcp"])
@pytest.mark.parametrize("names", [[], ["tensor"]], ids=["no tensors", "no elements"])
def test_an_empty_state_is_saved_and_read(crew, in_bucket, kind, names):
    # Only its extension tells an empty npz file from any other empty archive.
    job, url = crew.job(in_bucket.env, 2), in_bucket.url(f"out.{kind}")
    job(orders.save, {name: np.zeros((0, 3), np.float32) for name in names}, url, kind)
    job.start(orders.read, url)
    states = job.finish()
    with in_bucket.copy() as root:
        states.append(read_as_owner(root / f"out.{kind}", kind))
    for state in states:
        assert {name: one.shape for name, one in state.items()} == dict.fromkeys(names, (0, 3))


@pytest.mark.parametrize("kind", ["torch", "hdf5", *["torch-legacy", "dcp"] * WHOLE])
def test_plain_values_may_fill_several_parts(crew, in_bucket, kind):
    job, values = crew.job(in_bucket.env, 3), orders.large_values()
    job(orders.save_large_values, in_bucket.url(), kind)
    with in_bucket.copy() as root:
        if kind == "dcp":
            found = dict.fromkeys(values)
            dcp.load(found, checkpoint_id=root / "out", no_dist=True)
        elif kind == "hdf5":
            found = Checkpoint(root / "out").tree
        else:
            found = torch.load(root / "out", weights_only=False)
    assert [name for name in values if found[name] != values[name]] == []
    assert crew.job(in_bucket.env, 2)(orders.wrong_large_values, in_bucket.url()) == []


@pytest.mark.parametrize("kind", ["npy", "torch", "npz", "h5"])
def test_a_part_may_end_anywhere_about_a_tensors_end(crew, in_bucket, kind):
    """What follows the tensor is nothing in `npy`, and else its checksum and the file's tables."""
    job = crew.job(in_bucket.env, 2)

    def saved(size):
        in_bucket.clear()
        job(orders.save_noise, size, in_bucket.url(), kind)
        with in_bucket.copy() as root:
            assert np.array_equal(read_as_owner(root / "out", kind)["tensor"], orders.noise(size))
            if kind == "torch":
                assert zipfile.ZipFile(root / "out").testzip() is None
            if kind == "h5":
                shardwright("verify", root / "out")
            return (root / "out").read_bytes()

    start = saved(PART).index(orders.noise(64).tobytes())
    quick = (-1, 0, 1) if kind == "npy" else (6,)
    for gap in [*range(-2, 18), *range(18, 900, 37)] if WHOLE else quick:
        assert saved(PART - gap - start).index(orders.noise(64).tobytes()) == start


def test_a_part_may_end_inside_an_element(crew, in_bucket):
    job, remainders = crew.job(in_bucket.env, 3), set()
    for padding in ("", "x"):
        in_bucket.clear()
        job(orders.save_with_values, {"pad": padding}, in_bucket.url(), "torch-legacy", TWO_PARTS)
        file = in_bucket.get("out")
        state = torch.load(io.BytesIO(file), weights_only=False)
        assert state.pop("pad") == padding
        assert seed_of({name: np.asarray(one) for name, one in state.items()}, TWO_PARTS) == 1
        remainders.add(file.index(np.asarray(state["tensor"])[0].tobytes()) % 4)
    assert remainders != {0}


@pytest.mark.parametrize(("kind", "shapes"), [("torch", LARGE), ("npz", SMALL), ("hf", TWO_PARTS)])
def test_there_may_be_fewer_parts_than_ranks(crew, in_bucket, kind, shapes):
    with Proxy(in_bucket.server.endpoint) as proxy:
        crew.job(proxy.env, 5)(Team.save, 1, in_bucket.url(), kind, shapes)
    assert sum(request.operation == "UploadPart" for request in proxy.requests) <= 5
    assert in_bucket.only_seed(kind, shapes) == 1


def test_the_streaming_writer_gives_a_bucket_what_it_gives_a_disk(in_bucket, tmp_path):
    run(program("write_torch"), tmp_path / "a.pt")
    with Proxy(in_bucket.server.endpoint, bad_weather(0, share=0.3)) as proxy:
        run(program("write_torch"), in_bucket.url("a.pt"), env=proxy.env)
    assert (in_bucket.names(), in_bucket.open_uploads()) == (["a.pt"], [])
    ours, local = (
        torch.load(file, weights_only=True)
        for file in (io.BytesIO(in_bucket.get("a.pt")), tmp_path / "a.pt")
    )
    torch.testing.assert_close(ours.pop("model"), local.pop("model"), rtol=0, atol=0)
    assert ours.pop("history") == local.pop("history")
    torch.testing.assert_close(ours, local, rtol=0, atol=0)
