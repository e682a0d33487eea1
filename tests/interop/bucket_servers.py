"""S3 servers for tests: MinIO, SeaweedFS and moto, on loopback and with dummy keys.

launch/setup installs the first two, and names their folder in SHARDWRIGHT_BUCKET_SERVERS.
"""

import hashlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

ACCESS_KEY, SECRET_KEY, REGION = "dummy-access-key", "dummy-secret-key", "us-east-1"
PROGRAMS = os.environ.get("SHARDWRIGHT_BUCKET_SERVERS", "")
# What a suite for all stores should run on here.
KINDS = ("minio", "seaweedfs") if PROGRAMS else ("moto",)
START_TIMEOUT = 120.0

# Settings are laid over os.environ, and so cannot take away a developer's own profile, session
# token or AWS_ENDPOINT_URL_S3. Those would send a test to a real account. A test's children
# inherit the mark, so that they keep what it gives them even if they import this module.
CLEARED = "BUCKET_TESTS_CLEARED_AWS"
if not os.environ.get(CLEARED):
    for _name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[_name]
os.environ |= {CLEARED: "1", "AWS_EC2_METADATA_DISABLED": "true"}


def client_env(endpoint: str) -> dict[str, str]:
    """All that a client needs to talk to this endpoint, and to nothing else."""
    proxies = "http_proxy", "https_proxy", "all_proxy"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        **{spelling: "" for name in proxies for spelling in (name, name.upper())},
        "no_proxy": "*",
        "NO_PROXY": "*",
        CLEARED: "1",
    }


def client_for(endpoint: str, secret: str = SECRET_KEY) -> Any:
    """A boto3 client that reads no file of the user's, and tries each request once."""
    # Modules that only want the settings should not need boto3, nor wait for its import.
    import boto3
    import botocore.config
    import botocore.session

    session = botocore.session.Session()
    for file in ("config_file", "credentials_file"):
        session.set_config_variable(file, os.devnull)
    config = botocore.config.Config(
        signature_version="s3v4",
        s3={"addressing_style": "path"},
        proxies={},
        retries={"total_max_attempts": 1},
        max_pool_connections=32,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    keys = boto3.Session(ACCESS_KEY, secret, region_name=REGION, botocore_session=session)
    return keys.client("s3", endpoint_url=endpoint, config=config)


class Upload(NamedTuple):
    key: str
    id: str


class View:
    """What a server holds, seen without the code under test."""

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self.env = client_env(self.endpoint)
        self.client = client_for(self.endpoint)

    def new_bucket(self) -> str:
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return name

    def sizes(self, bucket: str, prefix: str = "") -> dict[str, int]:
        found = self._list("list_objects_v2", "Contents", bucket, prefix)
        return {entry["Key"]: entry["Size"] for entry in found}

    def keys(self, bucket: str, prefix: str = "") -> list[str]:
        return sorted(self.sizes(bucket, prefix))

    def upload(self, path: Path, bucket: str, key: str) -> str:
        """Copies a file to `key`, or a folder's files to below it. Returns the s3:// URL."""
        if path.is_dir():
            files = [file for file in path.rglob("*") if file.is_file()]
            keys = {file: _below(key) + file.relative_to(path).as_posix() for file in files}
        else:
            keys = {path: key}
        _for_each(lambda file: self.client.upload_file(str(file), bucket, keys[file]), list(keys))
        return f"s3://{bucket}/{key}"

    def download(self, bucket: str, key: str, path: Path) -> Path:
        """Copies the object `key`, or else all that is below it, to `path`. Returns that."""
        keys, folder = self.keys(bucket, key), _below(key)
        below = [one for one in keys if one.startswith(folder) and not one.endswith("/")]
        files = {one: path / one.removeprefix(folder) for one in below}
        if key in keys and key != folder:
            files = {key: path}
        if not files:
            raise FileNotFoundError(f"there is nothing at s3://{bucket}/{key}")

        def fetch(one: str) -> None:
            files[one].parent.mkdir(parents=True, exist_ok=True)
            self.client.download_file(bucket, one, str(files[one]))

        _for_each(fetch, list(files))
        return path

    def remove(self, bucket: str, prefix: str = "") -> None:
        """Deletes every object whose key starts with `prefix`."""
        keys = self.keys(bucket, prefix)
        _for_each(lambda key: self.client.delete_object(Bucket=bucket, Key=key), keys)

    def _list(self, operation: str, field: str, bucket: str, prefix: str) -> list[Any]:
        pages = self.client.get_paginator(operation).paginate(Bucket=bucket, Prefix=prefix)
        return [entry for page in pages for entry in page.get(field, [])]


class Server(View):
    """A server that this process started."""

    def __init__(self, kind: str, port: int, folder: Path, pid: int) -> None:
        super().__init__(f"http://127.0.0.1:{port}")
        self.kind, self.folder, self.pid = kind, folder, pid

    def open_uploads(self, bucket: str) -> list[Upload]:
        """Every multipart upload that was neither completed nor aborted."""
        return self._uploads(bucket)

    def _uploads(self, bucket: str, prefix: str = "") -> list[Upload]:
        found = self._list("list_multipart_uploads", "Uploads", bucket, prefix)
        return sorted(Upload(entry["Key"], entry["UploadId"]) for entry in found)


class _Minio(Server):
    listing_timeout = 10.0

    def open_uploads(self, bucket: str) -> list[Upload]:
        """MinIO takes a prefix for an exact key, and with none lists a cache of all its buckets.

        So the cache only suggests keys. The disk has a folder for each upload, under the SHA-256
        of its bucket and key, and one that no suggestion explains is an error.
        """
        on_disk = list(self.folder.glob("data/.minio.sys/multipart/*/*/xl.meta"))
        buckets = [entry["Name"] for entry in self.client.list_buckets()["Buckets"]]
        # MinIO writes an upload to disk before its cache has it, so one that is just being opened
        # gets a while to appear.
        deadline = time.monotonic() + self.listing_timeout
        while True:
            suggested = {upload.key for upload in self._uploads(bucket)}
            places = {_minio_folder(one, key): (one, key) for one in buckets for key in suggested}
            hidden = [file for file in on_disk if file.parts[-3] not in places and file.exists()]
            if not hidden:
                break
            if time.monotonic() > deadline:
                raise AssertionError(f"MinIO has open uploads that it does not list: {hidden}")
            time.sleep(0.05)
        used = {places.get(file.parts[-3], ("", "")) for file in on_disk}
        keys = sorted(key for its_bucket, key in used if its_bucket == bucket)
        return [upload for key in keys for upload in self._uploads(bucket, key)]


def _minio_folder(bucket: str, key: str) -> str:
    return hashlib.sha256(f"{bucket}/{key}".encode()).hexdigest()


def _below(key: str) -> str:
    return key.removesuffix("/") + "/" if key else ""


def _for_each(call: Callable[[Any], object], items: list[Any]) -> None:
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call, items))


def _program(name: str) -> Path:
    if not PROGRAMS:
        raise FileNotFoundError(f"no {name}: use tests/run, or set SHARDWRIGHT_BUCKET_SERVERS")
    return Path(PROGRAMS) / name


def _reserve_port(stack: ExitStack) -> int:
    """The kernel gives a bound port to nobody else, yet a server that names it may listen on it."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return int(holder.getsockname()[1])


def _new_folder(stack: ExitStack, kind: str, parent: Path | None) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=f"{kind}-", dir=parent)))


def _spawn(
    stack: ExitStack, command: list[object], folder: Path, settings: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    # The kernel kills the server when the thread that started it ends, however that happens. A
    # thread of its own lasts as long as the stack, which the caller's need not.
    parent = stack.enter_context(ThreadPoolExecutor(1))
    inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    with (folder / "log").open("wb") as log:
        process = parent.submit(
            subprocess.Popen,
            ["setpriv", "--pdeathsig", "KILL", *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=folder,
            env={**inherited, "HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true", **settings},
        ).result()
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def _wait_until_it_stores(server: Server, process: subprocess.Popen[bytes]) -> None:
    """A server listens some time before it can store. The probe's bucket stays."""
    from botocore.exceptions import BotoCoreError, ClientError

    deadline, bucket = time.monotonic() + START_TIMEOUT, None
    while True:
        try:
            bucket = bucket or server.new_bucket()
            server.client.put_object(Bucket=bucket, Key="probe", Body=b"probe")
            return
        except (BotoCoreError, ClientError) as error:
            if process.poll() is not None or time.monotonic() > deadline:
                log = (server.folder / "log").read_text(errors="replace")[-4000:]
                raise AssertionError(f"{server.kind} did not start:\n{log}") from error
            time.sleep(0.05)


@contextmanager
def minio(parent: Path | None = None, md5: bool = True) -> Iterator[Server]:
    """Like the other servers, it keeps its files in a temporary folder, in `parent` if given.

    Without `md5` its ETags are random, which spares it most of the work of an upload.
    """
    with ExitStack() as stack:
        folder, port = _new_folder(stack, "minio", parent), _reserve_port(stack)
        settings = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            # Reads then come from the page cache, and the disk's speed stays out of a benchmark.
            "MINIO_API_ODIRECT": "off",
            "MINIO_SCANNER_SPEED": "slowest",
            # It would take a drive that is also the system's for a mistake.
            "MINIO_CI_CD": "on",
        }
        options = ["--quiet", "--address", f"127.0.0.1:{port}", *([] if md5 else ["--no-compat"])]
        command = [_program("minio"), "server", *options, folder / "data"]
        process = _spawn(stack, command, folder, settings)
        server = _Minio("minio", port, folder, process.pid)
        _wait_until_it_stores(server, process)
        yield server


@contextmanager
def seaweedfs(parent: Path | None = None) -> Iterator[Server]:
    with ExitStack() as stack:
        folder = _new_folder(stack, "seaweedfs", parent)
        parts = "master", "volume", "filer", "s3"
        ports = {
            f"{part}.{use}": _reserve_port(stack) for part in parts for use in ("port", "port.grpc")
        }
        for part in parts:
            # No option moves these sockets, and a killed server leaves them.
            litter = Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock")
            stack.callback(litter.unlink, missing_ok=True)
        keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        user = {"name": "tests", "credentials": [keys], "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            # With no peers it need not wait for an election.
            "master.peers": "none",
            "volume.max": 10000,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "users.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [_program("weed"), "server", *(f"-{k}={v}" for k, v in options.items())]
        # Each bucket gets volumes of its own, seven by default.
        process = _spawn(stack, command, folder, {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"})
        server = Server("seaweedfs", ports["s3.port"], folder, process.pid)
        _wait_until_it_stores(server, process)
        # Once it has a volume it holds all writes until 15 s after its start, whatever its options.
        # That wait must not fall on a test with a deadline.
        _wait_until_it_stores(server, process)
        yield server


@contextmanager
def moto(parent: Path | None = None) -> Iterator[Server]:
    """It checks no signature, and two racing conditional writes can both win."""
    with ExitStack() as stack:
        folder, port = _new_folder(stack, "moto", parent), _reserve_port(stack)
        command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", port]
        process = _spawn(stack, command, folder, {"TMPDIR": str(folder)})
        server = Server("moto", port, folder, process.pid)
        _wait_until_it_stores(server, process)
        yield server


def start(kind: str, parent: Path | None = None) -> AbstractContextManager[Server]:
    return {"minio": minio, "seaweedfs": seaweedfs, "moto": moto}[kind](parent)
