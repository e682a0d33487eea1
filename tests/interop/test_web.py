"""Checkpoints at http:// and https:// addresses."""

import base64
import itertools
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save

import bucket_servers
import shardwright as sw
from harness import assert_bit_equal, assert_slices, load_slices, refusal, shardwright
from quantized_files import as_dtype, write_blocks
from remote_user import (
    MODEL,
    WEIGHTS,
    all_that_is_shown,
    assert_reads,
    kept_on_loopback,
    read_error,
    set_variables,
    weights,
)
from web_server import Reply, WebServer, file_reply, files_in, make_certificate, redirect

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")

SECRET = "s3cr3tOfTheTests"
BASIC = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
INDEXES = ["native/index.h5", "dcp/.metadata", "hf/model.safetensors.index.json"]


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    with kept_on_loopback(monkeypatch, tmp_path / "home") as home:
        yield home


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *arguments, **how: stack.enter_context(WebServer(*arguments, **how))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """WEIGHTS in each format, from its owner where one process can have that."""
    site = tmp_path_factory.mktemp("site")
    (source := site / "model.safetensors").write_bytes(MODEL)
    torch.save(WEIGHTS, site / "model.pt")
    torch.save(WEIGHTS, site / "legacy.pt", _use_new_zipfile_serialization=False)
    np.savez(site / "model.npz", **WEIGHTS)
    np.save(site / "a.npy", WEIGHTS["a"])
    dcp.save(WEIGHTS, storage_writer=dcp.FileSystemWriter(site / "dcp", thread_count=2))
    shardwright("convert", source, site / "model.h5")
    shardwright("convert", source, site / "native", "--shards", 3)
    shardwright("convert", source, site / "hf", "--to", "hf", "--max-shard-size", "30KB")
    return site


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls") / "server.pem")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with bucket_servers.start(bucket_servers.KINDS[0], tmp_path_factory.mktemp("s3")) as server:
        yield server


def the_model(visit):
    return file_reply(visit, MODEL)


def the_model_in_pieces(visit):
    first, last = map(int, visit.headers["range"].removeprefix("bytes=").split("-"))
    visit.headers["range"] = f"bytes={first}-{min(last, first + 19_999)}"
    return the_model(visit)


def behind_password(answer):
    return lambda visit: (
        answer(visit) if visit.headers.get("authorization") == BASIC else Reply(401)
    )


@pytest.mark.parametrize("ranks", [None, 3])
def test_weights_are_dequantised_from_a_server_that_sends_each_byte_once(serve, tmp_path, ranks):
    values = as_dtype(write_blocks(tmp_path / "fp8", {"w": (4100, 3000)}), torch.bfloat16)
    (like := tmp_path / "like.safetensors").write_bytes(save(values))
    url = f"{serve(files_in(tmp_path / 'fp8')).url}/model.safetensors"
    loaded = load_slices(url, ranks=ranks, by="columns", like=like)
    assert_slices(loaded, values, "columns")
    assert sum(rank.report["bytes_read"] for rank in loaded) < 1.05 * values["w"].numel()


@pytest.mark.parametrize(
    "name", ["model.safetensors", "model.pt", "legacy.pt", "model.h5", "model.npz", *INDEXES]
)
def test_ranks_load_each_format_over_tls(serve, site, certificate, monkeypatch, name):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    server = serve(files_in(site), certificate)
    loaded = load_slices(f"{server.url}/{name}", ranks=2, by="columns", like=site / "model.pt")
    assert_slices(loaded, WEIGHTS, "columns")


def test_a_lone_array_is_read(serve, site):
    assert_bit_equal(sw.read(f"{serve(files_in(site)).url}/a.npy?download=true"), WEIGHTS["a"])


@pytest.mark.parametrize("spelling", ["a b+é.safetensors", "a%20b%2B%C3%A9.safetensors#top"])
def test_an_address_may_be_escaped_or_not(serve, tmp_path, spelling):
    (tmp_path / "a b+é.safetensors").write_bytes(MODEL)
    assert_reads(f"{serve(files_in(tmp_path)).url}/{spelling}")


@pytest.mark.parametrize("name", ["my model", "100%", "a%41", "what?", "no#1"])
def test_a_name_in_an_index_is_a_files_name_and_no_address(serve, tmp_path, name):
    (tmp_path / f"{name}.safetensors").write_bytes(MODEL)
    entries = ", ".join(f'"{key}": "{name}.safetensors"' for key in WEIGHTS)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(f'{{"metadata": {{}}, "weight_map": {{{entries}}}}}')
    assert_reads(index)
    assert_reads(f"{serve(files_in(tmp_path)).url}/{index.name}")


@pytest.mark.parametrize("name", ["native", "native/", "absent.pt"])
def test_what_is_no_file_is_refused_with_advice(serve, site, name):
    url = f"{serve(files_in(site)).url}/{name}"
    message = refusal("inspect", url)
    assert url.rstrip("/") in message and "index.h5" in message


@pytest.mark.parametrize("index", INDEXES)
def test_a_file_that_a_folder_lacks_is_named(serve, site, tmp_path, index):
    copy = shutil.copytree((site / index).parent, (tmp_path / index).parent)
    lost = max(
        file for file in copy.iterdir() if file.stat().st_size > 20_000 and file != tmp_path / index
    )
    lost.unlink()
    assert lost.name in read_error(f"{serve(files_in(tmp_path)).url}/{index}")


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
def test_a_certificate_counts_only_while_it_is_trusted(serve, certificate, monkeypatch, variable):
    server = serve(the_model, certificate)
    url = f"{server.url}/model.safetensors"
    message = read_error(url)
    assert url in message and "certificate" in message and "SSL_CERT_FILE" in message
    assert server.visits == []
    monkeypatch.setenv(variable, str(certificate))
    assert_reads(url)
    monkeypatch.delenv(variable)
    assert "certificate" in read_error(url)


def test_the_advice_about_certificates_works_beside_other_tools_variables(
    serve, certificate, monkeypatch, tmp_path
):
    # Conda and many images set these two for all users.
    other = make_certificate(tmp_path / "other.pem")
    set_variables(monkeypatch, {"CURL_CA_BUNDLE": other, "REQUESTS_CA_BUNDLE": other})
    url = f"{serve(the_model, certificate).url}/model.safetensors"
    advised = next(word for word in read_error(url).split() if "_C" in word)
    monkeypatch.setenv(advised.strip(",."), str(certificate))
    assert_reads(url)


def test_a_trusted_certificate_of_another_host_is_refused(serve, monkeypatch, tmp_path):
    other = make_certificate(tmp_path / "other.pem", "IP:127.0.0.2")
    monkeypatch.setenv("SSL_CERT_FILE", str(other))
    assert_reads(f"{serve(the_model, other, host='127.0.0.2').url}/model.safetensors")
    server = serve(the_model, other)
    assert "certificate" in read_error(f"{server.url}/model.safetensors")
    assert server.visits == []


def test_a_presigned_url_is_read_and_never_shown(s3, site, tmp_path, caplog):
    bucket, key = s3.new_bucket(), "a b+c=é/model.pt"
    s3.upload(site / "model.pt", bucket, key)
    url = s3.client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})
    assert_slices(load_slices(url, ranks=2, like=site / "model.pt"), WEIGHTS)
    shown = all_that_is_shown(url, tmp_path, caplog)
    assert bucket in shown and "shardwright: error" not in shown
    assert url.rpartition("X-Amz-Signature=")[2][:16] not in shown
    assert bucket_servers.ACCESS_KEY not in shown


@pytest.mark.parametrize("outcome", ["served", "denied", "no checkpoint", "redirected in a loop"])
def test_neither_password_nor_query_is_shown(serve, tmp_path, caplog, outcome):
    def answer(visit):
        echo = f"{visit.target} {visit.headers}".encode()
        return {
            "served": the_model(visit),
            "denied": Reply(403, echo),
            "no checkpoint": file_reply(visit, b"<html>" + echo.partition(b" {")[0]),
            "redirected in a loop": redirect(visit.target),
        }[outcome]

    server = serve(behind_password(answer))
    url = f"http://me:{SECRET}@{server.authority}/model.safetensors?signature={SECRET}"
    shown = all_that_is_shown(url, tmp_path, caplog)
    assert f"{server.authority}/model.safetensors" in shown
    assert ("shardwright: error" in shown) == (outcome != "served")
    assert SECRET not in shown and BASIC not in shown


@pytest.mark.parametrize(
    "words",
    [
        "inspect http://me:{secret}/more@{server}/model.pt",
        "inspect http://me:{secret}#more@{server}/model.pt",
        "inspect HTTP://me:{secret}@{server}/model.pt",
        "inspect http:/me:{secret}@{server}/model.pt",
        "inspect ftp://me:{secret}@{server}/model.pt",
        "inspect s3://me:{secret}@bucket/model.pt",
        "inspect model.pt http://{server}/model.pt?signature={secret}",
        "convert {site}/model.pt http://{server}/model.pt?signature={secret}",
        "load {site}/model.pt --like http://{server}/model.pt?signature={secret}",
        "load {site}/model.pt --policy http://{server}/rules.yaml?signature={secret}",
        "convert {site}/model.pt out --to hf --assets http://{server}/?signature={secret}",
    ],
)
def test_a_mistake_does_not_show_the_secret(serve, site, tmp_path, words):
    words = words.format(secret=SECRET, server=serve(lambda _: Reply(404)).authority, site=site)
    result = shardwright(*words.split(), status=2, cwd=tmp_path)
    assert result.stderr and SECRET not in result.stdout + result.stderr


@pytest.mark.parametrize("index", INDEXES)
def test_the_files_beside_an_index_get_its_password_and_query(serve, site, index):
    server = serve(behind_password(files_in(site)))
    assert_reads(f"http://me:{SECRET}@{server.authority}/{index}?sig=a%2Fb%3D&path=c/d")
    assert len({visit.path for visit in server.visits}) > 2
    assert {visit.target.partition("?")[2] for visit in server.visits} == {"sig=a%2Fb%3D&path=c/d"}


def test_addresses_that_differ_only_in_the_query_are_different_files(serve):
    server = serve(lambda visit: file_reply(visit, save(weights(int(visit.query["id"]))), {}))
    first, second = (f"{server.url}/model.safetensors?id={seed}" for seed in (1, 2))
    assert_reads(first, weights(1))
    assert_reads(second, weights(2))
    shardwright("diff", first, first)
    shardwright("diff", first, second, status=1)


@pytest.mark.parametrize("host", ["127.0.0.2", "127.0.0.1"], ids=["host", "port"])
def test_no_password_or_query_follows_a_redirect_to_another(serve, host):
    storage = serve(the_model, host=host)
    front = serve(behind_password(lambda _: redirect(f"{storage.url}/blob")))
    assert_reads(f"http://me:{SECRET}@{front.authority}/model.safetensors?signature={SECRET}")
    assert storage.visits and SECRET not in str(storage.visits)
    assert not any("authorization" in visit.headers for visit in storage.visits)


@pytest.mark.parametrize("is_relative", [True, False])
def test_a_password_follows_a_redirect_on_its_own_server(serve, is_relative):
    def answer(visit):
        moved = redirect("/blob" if is_relative else f"{server.url}/blob")
        return the_model(visit) if visit.path == "/blob" else moved

    server = serve(behind_password(answer))
    assert_reads(f"http://me:{SECRET}@{server.authority}/model.safetensors")


def test_a_redirect_may_lead_to_https_but_not_away_from_it(serve, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    plain, secure = serve(the_model), serve(the_model, certificate)
    assert_reads(f"{serve(lambda _: redirect(secure.url)).url}/model.safetensors")
    message = read_error(f"{serve(lambda _: redirect(plain.url), certificate).url}/model.pt")
    assert plain.visits == []
    # The refusal must leave nothing behind that harms the next request.
    assert_reads(f"{secure.url}/model.safetensors")
    assert "redirect" in message


def test_a_redirect_cannot_lead_to_a_local_file(serve, site):
    server = serve(lambda _: redirect((site / "model.pt").as_uri()))
    assert "HTTP 302" in read_error(f"{server.url}/model.pt")


@pytest.mark.parametrize("status", [400, 403, 410])
def test_an_expired_redirect_is_renewed(serve, status):
    tickets, used, refused = itertools.count(), set(), []

    def once_for_each_ticket(visit):
        if visit.target in used:
            refused.append(visit)
            return Reply(status, b"Request has expired")
        used.add(visit.target)
        # The rest of a read is asked for at the address that the redirect gave.
        return the_model_in_pieces(visit)

    storage = serve(once_for_each_ticket, host="127.0.0.2")
    front = serve(lambda _: redirect(f"{storage.url}/blob?ticket={next(tickets)}"))
    assert_reads(f"{front.url}/model.safetensors")
    assert refused


def test_a_server_without_ranges_serves_small_files_only(serve):
    assert_reads(f"{serve(lambda _: Reply(200, MODEL)).url}/model.safetensors")
    large = save({"w": torch.zeros(2 << 20)})
    server = serve(lambda _: Reply(200, large))
    message = read_error(f"{server.url}/model.safetensors")
    assert "does not serve ranges" in message and "download" in message
    assert len(server.visits) <= 2


def test_a_server_may_send_less_than_the_range(serve):
    assert_reads(f"{serve(the_model_in_pieces).url}/model.safetensors")


@pytest.mark.parametrize("sign", ["ETag", "weak ETag", "Last-Modified", "size", "removed"])
def test_a_file_that_is_replaced_in_mid_read_is_an_error(serve, sign):
    # It is too large for the read of its header to bring all of it.
    old, new = (save({"w": torch.full((1 << 19,), value)}) for value in (1.0, 2.0))
    marks = {
        "ETag": [{"ETag": '"1"'}, {"ETag": '"2"'}],
        "weak ETag": [{"ETag": 'W/"1"'}, {"ETag": 'W/"2"'}],
        "Last-Modified": [{"Last-Modified": f"Thu, 01 Jan 2026 00:00:0{s} GMT"} for s in (1, 2)],
    }.get(sign, [{}, {}])

    def answer(visit):
        if sum(not earlier.is_probe for earlier in server.visits) <= 1:
            return file_reply(visit, old, marks[0])
        if sign == "removed":
            return Reply(404)
        return file_reply(visit, new + b" " * (sign == "size"), marks[1])

    server = serve(answer)
    message = read_error(f"{server.url}/model.safetensors")
    assert f"{server.url}/model.safetensors: changed while it was being read" in message


WRITERS = {
    "file": lambda url: sw.save(WEIGHTS, f"{url}.pt"),
    "folder": lambda url: sw.save(WEIGHTS, url),
    "run": lambda url: sw.Checkpointer(url).save(1, WEIGHTS),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_writing_is_refused(serve, writer):
    server = serve(lambda _: Reply(404))
    with pytest.raises(sw.UsageError, match=f"{server.url}/out.*can only be read.*s3://"):
        WRITERS[writer](f"{server.url}/out")
    assert {visit.method for visit in server.visits} <= {"GET"}
