"""Downloading a model with the real client, from a hub on loopback that knows only its branch."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.hub import fetch_model
from cluster.model.pinning import fetch_generation, pin

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "model.bin": b"pickle", "onnx/a.json": b"[]"}


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        listing = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]
        self.server.paths.append(path)
        route, _, revision = path.removeprefix("/api/models/a/").partition("/")[2].partition("/")
        replies = {"tree": listing, "revision": {"id": "a/b"}} if revision in self.server.revisions else {}
        reply = {"id": "a/b"} if path.count("/") == 4 else replies.get(route)
        body = files.get(name) if reply is None else json.dumps(reply).encode()
        self.send_response(404 if body is None or not files else 200)
        self.send_header("X-Repo-Commit", self.server.commits.get(name, "a" * 40))
        self.send_header("ETag", hashlib.sha256(body := body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.commits = dict(FILES), {}
        server.revisions, server.paths = {"main"}, []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_only_what_is_needed_is_downloaded_and_then_serves_without_the_hub(mirror):
    assert names_in(fetch_model("a/b", weights=False)) == ["config.json"]
    folder = fetch_model("a/b", weights=True)
    assert names_in(folder) == ["config.json", "model.safetensors"]
    mirror.files.clear()
    assert fetch_model("a/b", weights=True) == folder


def test_further_chat_templates_are_downloaded(mirror):
    mirror.files["additional_chat_templates/tool_use.jinja"] = b"tools"
    folder = fetch_model("a/b", weights=False)
    assert (folder / "additional_chat_templates" / "tool_use.jinja").read_bytes() == b"tools"
    assert names_in(folder) == ["additional_chat_templates", "config.json"]


def test_a_cached_model_does_not_wait_for_a_hub_that_is_down(mirror, monkeypatch):
    folder, waits = fetch_model("a/b", weights=True), []
    mirror.shutdown()
    mirror.server_close()
    monkeypatch.setattr(time, "sleep", waits.append)
    assert (fetch_model("a/b", weights=True), waits) == (folder, [])


def test_weights_that_could_not_be_downloaded_are_not_called_missing(mirror):
    fetch_model("a/b", weights=False)
    mirror.files.clear()
    with pytest.raises(SetupError, match="could not be downloaded"):
        fetch_model("a/b", weights=True)


def test_files_of_two_commits_are_not_mixed(mirror):
    mirror.commits["config.json"] = "b" * 40
    with pytest.raises(SetupError, match="changed during the download"):
        fetch_model("a/b", weights=True)


@pytest.mark.parametrize(("model", "message"), [("a/b", "has no config.json"), ("a/b-GGUF", "GGUF format")])
def test_a_repository_with_nothing_to_download_is_refused(mirror, model, message):
    mirror.files = {"b.gguf": b"weights"}
    with pytest.raises(SetupError, match=message):
        fetch_model(model, weights=True)


def test_a_pinned_commit_that_was_downloaded_needs_no_hub_and_outlasts_a_push(mirror):
    generation = pin(Settings(model="a/b"))
    assert generation.commit == "a" * 40
    folder = fetch_generation(Settings(), generation, weights=True).model
    mirror.files["model.safetensors"], mirror.commits = b"pushed", dict.fromkeys(FILES, "b" * 40)
    assert fetch_model("a/b", weights=True).name == "b" * 40
    mirror.paths.clear()
    assert fetch_generation(Settings(), generation, weights=True).model == folder
    assert (Path(folder, "model.safetensors").read_bytes(), mirror.paths) == (b"weights", [])


def test_a_mirror_that_has_lost_the_pinned_commit_cannot_supply_another(mirror):
    generation = pin(Settings(model="a/b"))
    mirror.commits = dict.fromkeys(FILES, "b" * 40)
    with pytest.raises(SetupError, match="no longer gives commit a"):
        fetch_generation(Settings(), generation, weights=True)


def test_a_revision_is_resolved_once_and_then_asked_for_by_its_commit(mirror):
    with pytest.raises(SetupError, match="--revision"):
        pin(Settings(model="a/b", revision="v2"))
    mirror.revisions = {"v2", "a" * 40}
    generation = pin(Settings(model="a/b", revision="v2"))
    mirror.paths.clear()
    fetch_generation(Settings(), generation, weights=True)
    assert mirror.paths and all("a" * 40 in path for path in mirror.paths)
