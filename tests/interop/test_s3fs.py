"""Two hosts, each with its own s3fs mount of one bucket. Needs root, `s3fs`, `minio` and `curl`."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

from harness import assert_same_tensors, load_tensors
from hosts import make_hosts
from programs import program, run
from s3fs_ranks import FORMATS, LARGEST_SHARD, make_state

pytestmark = pytest.mark.skipif(not os.environ.get("SHARDWRIGHT_S3FS"), reason="on demand")

# The server and the s3fs processes all run on the loopback of host 0.
ENDPOINT = "http://127.0.0.1:9000"
USER, SECRET = "dummy-user", "dummy-secret"
SETTINGS = {
    "MINIO_ROOT_USER": USER,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_BROWSER": "off",
    "MINIO_UPDATE": "off",
    "AWSACCESSKEYID": USER,
    "AWSSECRETACCESSKEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
}
EXPECTED = {name: torch.from_numpy(array) for name, array in make_state(2).items()}


@contextmanager
def daemon(*command, home):
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **SETTINGS}
    with subprocess.Popen([str(word) for word in command], env=environment) as process:
        try:
            yield
        finally:
            process.terminate()


def repeat_until_it_works(*command):
    for _ in range(600):
        if (result := run(*command, status=None)).returncode == 0:
            return
        time.sleep(0.2)
    raise AssertionError(f"{command}: {result.stderr}")


@contextmanager
def mounted(hosts, host, folder):
    places = f"--net=/proc/{hosts.pids[0]}/ns/net", f"--mount=/proc/{hosts.pids[host]}/ns/mnt"
    options = f"url={ENDPOINT},use_path_request_style"
    hosts.shell(host, ["mkdir", "-p", folder])
    command = "nsenter", *places, "s3fs", "bucket", folder, "-f", "-o", options
    with daemon(*command, home=hosts.local):
        repeat_until_it_works(*hosts.enter(host), "mountpoint", "-q", folder)
        yield folder


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Each has the bucket at `hosts.local / "bucket"`."""
    folder = tmp_path_factory.mktemp("s3fs")
    with ExitStack() as stack:
        hosts = stack.enter_context(make_hosts(2, folder))
        server = "minio", "server", "--quiet", "--address", "127.0.0.1:9000", folder / "objects"
        stack.enter_context(daemon(*hosts.enter(0), *server, home=folder))
        signed = "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{USER}:{SECRET}"
        curl = "curl", "--fail", "--noproxy", "*", *signed, "-X", "PUT", f"{ENDPOINT}/bucket"
        repeat_until_it_works(*hosts.enter(0), *curl)
        for host in range(2):
            stack.enter_context(mounted(hosts, host, hosts.local / "bucket"))
        yield hosts


@pytest.fixture(scope="module")
def saves(hosts):
    script = Path(__file__).with_name("s3fs_ranks.py")
    hosts.launcher([2, 1])(sys.executable, script, hosts.local / "bucket", ranks=3, timeout=900)


def assert_exact(hosts, name, copies):
    """As a third mount, which has cached nothing, finds it; and as both hosts do."""
    with mounted(hosts, 1, hosts.local / "fresh") as fresh:
        hosts.shell(1, ["cp", "-r", fresh / name, copies])
        assert ".shardwright-" not in hosts.shell(1, ["ls", "-A", fresh, fresh / name])
    assert_same_tensors(load_tensors(copies / name), EXPECTED)
    run(program("shardwright"), "verify", copies / name)
    both = hosts.launcher([1, 1])
    both(program("shardwright"), "diff", hosts.local / "bucket" / name, copies / name, ranks=2)


@pytest.mark.usefixtures("saves")
@pytest.mark.parametrize(
    "name", ["run", *(f"{how}-{kind}" for how in ("saved", "replaced") for kind in FORMATS)]
)
def test_a_save_is_exact(hosts, name, tmp_path):
    assert_exact(hosts, name, tmp_path)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_conversion_is_exact(hosts, kind, tmp_path):
    name = f"converted-{kind}"
    for seed in (1, 2):
        source = tmp_path / "source.pt"
        torch.save({key: torch.from_numpy(a) for key, a in make_state(seed).items()}, source)
        options = "--to", kind, "--overwrite", "--max-shard-size", LARGEST_SHARD
        command = program("shardwright"), "convert", source, hosts.local / "bucket" / name
        hosts.launcher([1, 1])(*command, *options, ranks=2)
    assert_exact(hosts, name, tmp_path)
