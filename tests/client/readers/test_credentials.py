"""Credentials stay out of elements, messages, statistics and states."""

import json
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

import feedline as fl
from feedline import Dataset
from feedline.io import remote
from feedline_server.ray_executor.variables import for_actors

SECRET = "hunter2"


class Guarded(BaseHTTPRequestHandler):
    """Each file holds its own path and query, less the secret."""

    def do_GET(self):
        login = f"Basic {b64encode(f'user:{SECRET}'.encode()).decode()}"
        allowed = SECRET in self.path or self.headers["Authorization"] == login
        body = self.path.replace(SECRET, "").encode()
        self.send_response(200 if allowed else 403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(remote, "_listed", {})
    with ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("url", "content"),
    [
        ("http://user:{secret}@{host}/{n}.txt", "/{n}.txt"),
        ("http://{host}/{n}.txt?X-Amz-Signature={secret}", "/{n}.txt?X-Amz-Signature="),
        ("http://{host}/get?id={n}&k={secret}", "/get?id={n}&k="),
        ("http://{host}/get?token={n}{secret}", "/get?token={n}"),
    ],
)
def test_listed_names_hold_no_credential_and_can_be_read(mode, host, url, content):
    names = Dataset.list_files([url.format(secret=SECRET, host=host, n=n) for n in range(2)], shuffle=False)
    expected = [content.format(n=n) for n in range(2)]
    lines = names.filter(bool).interleave(fl.read_text, 2)
    assert list(lines) == list(fl.read_text(list(names))) == expected
    assert list(fl.TextLineDataset(names)) == [line.encode() for line in expected]
    with lines.map(float).iterator(0) as iterator, pytest.raises(fl.ElementError) as caught:
        shown = [list(names), lines.explain(), json.dumps(iterator.state_dict()), iterator.stats()]
        next(iterator)
    assert SECRET not in f"{shown} {caught.value}"


def test_a_name_from_another_program_is_not_taken_for_another_file(debug, host):
    (name,) = Dataset.list_files(f"http://{host}/get?id=1&token={SECRET}")
    remote._listed.clear()
    with pytest.raises(fl.PipelineError, match="in another program"):
        fl.read_text(name)


def test_an_error_names_a_url_without_its_login(debug):
    with pytest.raises(fl.ElementError, match="ftp://host/a") as caught:
        list(Dataset.from_sequence([f"ftp://user:{SECRET}@host/a"]).map(lambda url: 1 // 0))
    assert SECRET not in str(caught.value)


def test_actors_get_settings_but_no_secrets():
    settings = {"TZ": "UTC", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "RANK": "3"}
    secrets = dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "RAY_AUTH_TOKEN", "DATABASE_URL"), SECRET)
    assert for_actors(settings | secrets | {"LANG": "C"}, set_by_ray={"LANG"}) == settings


def test_the_kubernetes_manifest_opens_no_port():
    text = (Path(__file__).parents[3] / "deploy" / "kubernetes.yaml").read_text()
    pod = yaml.safe_load(text)["spec"]["template"]["spec"]
    containers = [*pod["initContainers"], *pod["containers"]]
    assert [each["command"][0] for each in containers] == ["feedline", "python"]
    assert not any("ports" in each for each in containers)
