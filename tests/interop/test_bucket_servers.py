"""The servers that the tests of buckets stand on."""

import ipaddress
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

import bucket_servers
from programs import run

EVERY_KIND = sorted({*bucket_servers.KINDS, "moto"})


@pytest.fixture(scope="module", params=EVERY_KIND)
def server(request):
    with bucket_servers.start(request.param) as server:
        yield server


def files_in(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def test_a_folder_and_a_file_come_back_as_they_went(server, tmp_path):
    source = tmp_path / "source"
    (source / "step=1").mkdir(parents=True)
    for name, size in {".metadata": 5, "step=1/a b+é": 9 << 20, "empty": 0}.items():
        (source / name).write_bytes(os.urandom(size))
    bucket = server.new_bucket()
    assert server.upload(source, bucket, "run") == f"s3://{bucket}/run"
    server.upload(source / ".metadata", bucket, "run.pt")
    assert server.keys(bucket) == ["run.pt", "run/.metadata", "run/empty", "run/step=1/a b+é"]
    assert files_in(server.download(bucket, "run", tmp_path / "copy")) == files_in(source)
    file = server.download(bucket, "run.pt", tmp_path / "file")
    assert file.read_bytes() == (source / ".metadata").read_bytes()
    server.remove(bucket, "run/")
    with pytest.raises(FileNotFoundError):
        server.download(bucket, "run", tmp_path / "nothing")


def test_open_uploads_are_all_found_and_only_in_their_own_bucket(server):
    client, bucket, other = server.client, server.new_bucket(), server.new_bucket()

    def begin(bucket, key):
        return key, client.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]

    keys = "a", "deep/er/key", "deep/er/key", "deep/er/key2", ".hidden/step=1 é", "done", "dropped"
    *left, done, dropped = [begin(bucket, key) for key in keys]
    elsewhere = [begin(other, "a"), begin(other, "b")]
    upload = {"Bucket": bucket, "Key": "done", "UploadId": done[1]}
    parts = [
        {"PartNumber": 1, "ETag": client.upload_part(**upload, PartNumber=1, Body=b"x")["ETag"]}
    ]
    client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
    client.abort_multipart_upload(Bucket=bucket, Key="dropped", UploadId=dropped[1])
    assert server.open_uploads(bucket) == sorted(left)
    assert server.open_uploads(other) == elsewhere
    assert server.open_uploads(server.new_bucket()) == []

    if server.kind == "minio":
        # Should its cache ever forget an upload, the disk still gives that away.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(server, "_uploads", lambda bucket, prefix="": [])
            patch.setattr(server, "listing_timeout", 0.2)
            with pytest.raises(AssertionError, match="does not list"):
                server.open_uploads(bucket)

        # One that is on the disk a moment before it is in the cache is waited for.
        with pytest.MonkeyPatch.context() as patch:
            listed, late = server._uploads, [[], []]
            patch.setattr(server, "_uploads", lambda *where: late.pop() if late else listed(*where))
            assert server.open_uploads(bucket) == sorted(left)


def test_the_settings_are_enough_for_a_client_and_override_the_users(server):
    bucket = server.new_bucket()
    put = f"import boto3; boto3.client('s3').put_object(Bucket='{bucket}', Key='k', Body=b'x')"
    users = {"AWS_PROFILE": "of-the-user", bucket_servers.CLEARED: ""}
    script = f"import bucket_servers, os; os.environ |= {server.env}; {put}"
    run(sys.executable, "-c", script, env=users, cwd=Path(__file__).parent)
    assert server.keys(bucket) == ["k"]


def test_a_child_that_imports_the_module_keeps_its_endpoint():
    script = "import bucket_servers, os; print(os.environ['AWS_ENDPOINT_URL'])"
    given = {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    said = run(sys.executable, "-c", script, env=given, cwd=Path(__file__).parent).stdout
    assert said == "http://127.0.0.1:1\n"


def test_it_uses_only_loopback(server):
    lines = run("ss", "--no-header", "-tuanp").stdout.splitlines()
    own = [line.split()[4].rpartition(":")[0] for line in lines if f"pid={server.pid}," in line]
    assert own
    assert all(ipaddress.ip_address(address.strip("[]")).is_loopback for address in own)


def test_a_server_dies_with_the_process_that_started_it(tmp_path):
    script = f"""
import bucket_servers, sys
with bucket_servers.start({bucket_servers.KINDS[0]!r}, {str(tmp_path)!r}) as server:
    print(server.pid, flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(
            [sys.executable, "-c", script], cwd=Path(__file__).parent, **pipes
        ) as test,
        open(os.pidfd_open(int(test.stdout.readline()))) as server,
    ):
        ended = select.poll()
        ended.register(server, select.POLLIN)
        assert not ended.poll(0)
        test.kill()
        assert ended.poll(30_000)
