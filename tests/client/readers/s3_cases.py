"""S3 on moto's server, with a real daemon. test_remote.py runs this file where there is only loopback."""

import gzip
import io
import logging
import os
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from test_webdataset import archive, keys_and_errors, pairs

import feedline as fl

if os.environ.get("AWS_EC2_METADATA_DISABLED") != "true" or len(socket.if_nameindex()) > 1:
    pytest.skip("run this through benchmarks/loopback-only", allow_module_level=True)

STATUSES = {"SlowDown": 503, "InternalError": 500, "AccessDenied": 403}


class Bucket:
    """moto's S3, behind a layer that notes requests and injects faults."""

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends
        from moto.server import create_backend_app

        self.app, self.backend = create_backend_app("s3"), s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self.backend.create_bucket("data", "us-east-1")
        self.requests, self.faults, self.lock = [], [], threading.Lock()

    def put(self, key, data):
        self.backend.put_object("data", key, data)

    def __call__(self, environ, respond):
        with self.lock:
            self.requests.append(environ["REQUEST_METHOD"])
            fault = self.faults.pop(0) if self.faults and self.requests[-1] == "GET" else None
        if fault in STATUSES:
            respond(f"{STATUSES[fault]} {fault}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{fault}</Code><Message>{fault}</Message></Error>".encode()]
        body = b"".join(self.app(environ, respond))
        return [body[: len(body) // 2] if fault == "cut" else body]


@pytest.fixture(scope="module")
def served():
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    bucket = Bucket()
    server = make_server("127.0.0.1", 0, bucket, threaded=True)
    bucket.options = {
        "key": "fake-key",
        "secret": "fake-secret",
        "endpoint_url": f"http://127.0.0.1:{server.port}",
    }
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    yield bucket
    server.shutdown()
    thread.join()


@pytest.fixture
def bucket(served, daemon):
    served.requests.clear()
    served.faults.clear()
    return served


def test_over_a_thousand_keys_are_listed_without_a_request_for_each(bucket):
    for n in range(1100):
        bucket.put(f"many/{'ab'[n % 2]}/{n:04}.JPG", b"%d" % n)
    for litter in ("many/a/", "many/.cache/1.jpg", "many/a/._0.jpg", "many/top.jpg"):
        bucket.put(litter, b"")
    photos = fl.read_image_folder("s3://data/many", storage_options=bucket.options)
    assert (len(photos), photos.class_names) == (1100, ["a", "b"])
    assert len(bucket.requests) < 8
    assert list(photos.shard(50, 0)) == [
        (b"%d" % n, n % 2) for n in [*range(0, 1100, 2), *range(1, 1100, 2)][::50]
    ]
    other = fl.read_image_folder("s3://data/many/", storage_options={**bucket.options, "secret": "another"})
    assert other.fingerprint() == photos.fingerprint()


def test_transient_faults_are_retried_and_a_refusal_is_not(bucket):
    bucket.put("text/a.txt", b"one\ntwo\n")
    bucket.faults += ["InternalError", "SlowDown"]
    dataset = fl.read_text("s3://data/text/*.txt", storage_options=bucket.options)
    bucket.faults += ["SlowDown", "InternalError", "cut"]
    assert (list(dataset), bucket.faults) == (["one", "two"], [])
    bucket.faults += ["AccessDenied"] * 9
    with pytest.raises(fl.ElementError, match=r"s3://data/text/a\.txt.*AccessDenied.*credentials") as caught:
        list(dataset)
    # The next epoch, which starts early, may have met one too.
    assert len(bucket.faults) >= 7 and "fake-" not in str(caught.value)


def test_a_listing_is_never_stale_and_a_changed_file_is_noticed(bucket):
    bucket.put("fresh/a.txt", b"old")
    before = fl.read_text("s3://data/fresh/*", storage_options=bucket.options)
    bucket.put("fresh/a.txt", b"new")
    bucket.put("fresh/b.txt", b"more")
    assert list(fl.read_text("s3://data/fresh/*", storage_options=bucket.options)) == ["new", "more"]
    with pytest.raises(fl.ElementError, match="has changed"):
        list(before)
    for url in ("s3://data/none", "s3://nobucket/*.txt"):
        with pytest.raises(fl.PipelineError, match="found no file"):
            fl.read_text(url, storage_options=bucket.options)


@pytest.mark.parametrize("new", [b"new\n" * 500_000, b"short"], ids=["as long", "shorter"])
def test_a_file_that_is_replaced_during_a_read_is_an_error(bucket, debug, new):
    bucket.put("moving/a.txt", b"old\n" * 500_000)
    lines = iter(fl.read_text("s3://data/moving", storage_options=bucket.options))
    assert next(lines) == "old"
    bucket.put("moving/a.txt", new)
    seen = set()
    with pytest.raises(fl.ElementError, match="has changed"):
        seen.update(lines)
    assert seen == {"old"}


def test_a_partitioned_table_and_its_cache(bucket, tmp_path):
    for year in (1, 2):
        pq.write_table(pa.table({"n": [year]}), out := io.BytesIO())
        bucket.put(f"table/year={year}/a.parquet", out.getvalue())
    dataset = fl.read_parquet("s3://data/table", storage_options=bucket.options, cache_dir=tmp_path)
    bucket.requests.clear()
    assert (list(dataset), bucket.requests) == ([{"n": 1, "year": 1}, {"n": 2, "year": 2}], [])
    bucket.put("table/_delta_log/0.json", b"")
    with pytest.raises(fl.PipelineError, match="a Delta table"):
        fl.read_parquet("s3://data/table/year=1", storage_options=bucket.options)


def test_shards_stream(bucket):
    bucket.put("shards/0.tar", archive([*pairs(3), ("1.json", b"")]))
    bucket.put("shards/1.tar.gz", gzip.compress(archive(pairs(2))))
    dataset = fl.read_webdataset("s3://data/shards/{0.tar,1.tar.gz}", storage_options=bucket.options)
    first, error, *rest = keys_and_errors(dataset)
    assert [first, *rest] == ["0", "2", "0", "1"]
    assert "s3://data/shards/0.tar, byte 2048" in error


def test_a_cut_jpeg_names_its_url(bucket):
    Image.effect_noise((64, 64), 50).save(out := io.BytesIO(), "JPEG")
    bucket.put("photos/cat/cut.jpg", out.getvalue()[:-200])
    photos = fl.read_image_folder("s3://data/photos", storage_options=bucket.options)
    with pytest.raises(fl.ElementError, match=r"s3://data/photos/cat/cut\.jpg"):
        list(photos.map(fl.vision.decode(), component=0))


def test_a_web_server_that_ignores_ranges(debug, tmp_path):
    lines = [str(n) for n in range(50_000)]
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            for tail in ("a.txt.gz?signature=hunter2", "*.gz", ""):
                assert list(fl.read_text(f"{url}/{tail}")) == lines
            with pytest.raises(fl.PipelineError, match=r"found no file at http://[\d.:]+/b\.txt\. "):
                fl.read_text(f"{url}/b.txt?signature=hunter2")
        finally:
            server.shutdown()
