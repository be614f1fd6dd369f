import io
import json
import threading
import time
import zipfile
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest

from oil.sources import download, fetching

COCO_ZIP = "/annotations/annotations_trainval2017.zip"
LVIS_ZIP = "/LVIS/lvis_v1_train.json.zip"


def create_zip(members):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        for name, content in members.items():
            writer.writestr(name, json.dumps(content))
    return archive.getvalue()


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files` with range support. Each request first consumes one of `server.faults` for its path."""

    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Range"]))
        fault = server.faults[self.path].pop(0) if server.faults.get(self.path) else None
        content = server.files.get(self.path)
        if fault == "stall":
            time.sleep(1)
            return
        if content is None or isinstance(fault, int):
            self.send_error(fault or 404)
            return
        content = b"<html>Sign in to this network</html>" if fault == "portal" else content
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and fault != "no ranges" else 0
        if start >= len(content):
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(2**40 if fault == "huge" else len(content) - start))
        self.end_headers()
        self.wfile.write(content[start : start + 5000] if fault == "break" else content[start:])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(project, monkeypatch):
    """Serve the official layout on loopback. The last ten scenes are only in LVIS, which labels signs as billboards."""
    monkeypatch.setattr(fetching, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    monkeypatch.setattr(fetching, "_CHUNK_BYTES", 1000)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {}
    server.faults = {}
    server.requests = []
    coco = json.loads(Path("coco/annotations/instances.json").read_text())
    for image in coco["images"]:
        content = Path("coco/images", image["file_name"]).read_bytes()
        image["file_name"] = f"{image['id']:012d}.jpg"
        image["coco_url"] = f"http://127.0.0.1:{server.server_port}/elsewhere/{image['file_name']}"
        server.files[f"/train2017/{image['file_name']}"] = content
    names = {"stop sign": "billboard", "car": "car_(automobile)"}
    lvis = {
        "images": [{key: image[key] for key in ("id", "height", "width", "coco_url")} for image in coco["images"]],
        "annotations": [a for a in coco["annotations"] if a["image_id"] > 60],
        "categories": [c | {"name": names.get(c["name"], c["name"])} for c in coco["categories"]],
    }
    server.coco = coco | {"annotations": [a for a in coco["annotations"] if a["image_id"] <= 60]}
    server.files[COCO_ZIP] = create_zip({"annotations/instances_train2017.json": server.coco, "../../escaped.json": {}})
    server.files[LVIS_ZIP] = create_zip({"lvis_v1_train.json": lvis})
    server.build = f"fcformer-oil build --download --mirror http://127.0.0.1:{server.server_port}/ --force"
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def count_image_requests(server):
    return Counter(path for path, _ in server.requests if path.endswith(".jpg"))


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("car", "http://images.cocodataset.org/annotations/annotations_trainval2017.zip"),
        ("billboard", "https://dl.fbaipublicfiles.com/LVIS/lvis_v1_train.json.zip"),
    ],
)
def test_download_uses_official_url_without_mirror(project, name, url):
    with mock.patch.object(fetching.Fetcher, "fetch", side_effect=fetching.UnavailableFileError("Nothing is fetched.")):
        message = project.expect_error(f"fcformer-oil build --download --classes {name} --force")
    assert f"Cannot download {url}:" in message


def test_download_fetches_only_selected_images_once(project, server):
    result = project.run_json(f"{server.build} --size 16")
    assert result["count"] == 16
    assert "billboard" in result["classes"]
    request_counts = count_image_requests(server)
    assert len(request_counts) <= 16 + 8  # up to two images are read for each of the 4 surfaces
    assert set(request_counts.values()) == {1}
    assert all(path.startswith("/train2017/") for path in request_counts)


def test_download_does_not_extract_archive(project, server, cache):
    project.run_json(f"{server.build} --classes car --size 2")
    assert not list(cache.parent.parent.rglob("escaped.json"))


def test_download_decompresses_new_archive_once(project, server):
    with mock.patch.object(download, "_read_member", wraps=download._read_member) as read_member:
        project.run_json(f"{server.build} --classes car --size 2")
    assert read_member.call_count == 1


def test_second_build_uses_only_cache(project, server):
    project.run_json(f"{server.build} --size 16")
    first = Path("data/library.oil").read_bytes()
    server.requests.clear()
    project.run_json(f"{server.build} --size 16")
    assert server.requests == []
    assert Path("data/library.oil").read_bytes() == first


def test_download_uses_lvis_only_for_classes_missing_from_coco(project, server):
    assert project.run_json(f"{server.build} --classes car")["classes"] == {"car": 26}
    assert LVIS_ZIP not in dict(server.requests)
    assert project.run_json(server.build)["classes"]["car"] == 26


def test_download_skips_coco_for_billboards_only(project, server):
    assert project.run_json(f"{server.build} --classes billboard")["classes"] == {"billboard": 5}
    assert COCO_ZIP not in dict(server.requests)


@pytest.mark.parametrize("faults", [[503, 429], ["portal"], ["stall"], ["break", "no ranges"]])
def test_download_retries_transient_faults(project, server, monkeypatch, faults):
    monkeypatch.setattr(fetching, "TIMEOUT_SECONDS", 0.5)
    server.faults = {COCO_ZIP: list(faults), "/train2017/000000000001.jpg": list(faults)}
    result = project.run_json(f"{server.build} --classes car")
    assert result["count"] == 26
    assert result["problems"] == []
    assert not any(server.faults.values())


def test_interrupted_download_resumes_in_next_build(project, server):
    server.faults = {COCO_ZIP: ["break", "break", 500, 500, 500]}
    assert "Run the same command again" in project.expect_error(f"{server.build} --classes car")
    server.requests.clear()
    assert project.run_json(f"{server.build} --classes car")["count"] == 26
    assert server.requests[0] == (COCO_ZIP, "bytes=10000-")


def test_persistent_server_error_fails_build(project, server):
    server.faults = {"/train2017/000000000001.jpg": [503] * 4}
    assert "000000000001.jpg: 503" in project.expect_error(f"{server.build} --classes car")


def test_download_skips_and_reports_missing_image(project, server):
    del server.files["/train2017/000000000001.jpg"]
    result = project.run_json(f"{server.build} --classes car")
    assert result["dropped"] == {"with no photograph": 1}
    assert "000000000001.jpg" in result["problems"][0]


def test_download_skips_and_reports_corrupt_image(project, server):
    server.files["/train2017/000000000001.jpg"] = server.files["/train2017/000000000001.jpg"][:2000]
    result = project.run_json(f"{server.build} --classes car")
    assert result["count"] == 25
    assert "000000000001.jpg is damaged" in result["problems"][0]


def test_annotation_file_name_cannot_control_url(project, server):
    server.coco["images"][0]["file_name"] = "../secret.jpg"
    server.files[COCO_ZIP] = create_zip({"annotations/instances_train2017.json": server.coco})
    assert project.run_json(f"{server.build} --classes car")["problems"] == ["Cannot find secret.jpg."]
    assert "secret" not in str(server.requests)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda server: server.files.pop(COCO_ZIP), "HTTP 404"),
        (lambda server: server.files.update({COCO_ZIP: create_zip({"other.json": {}})}), "damaged"),
        (lambda server: server.faults.update({COCO_ZIP: ["huge"]}), "1,024 MiB"),
        (lambda server: server.faults.update({COCO_ZIP: [401]}), "HTTP 401"),
    ],
)
def test_download_rejects_invalid_archive(project, server, change, message):
    change(server)
    assert message in project.expect_error(server.build)


def test_keep_all_does_not_apply_to_downloaded_source(project, server):
    file = Path("coco/annotations/instances.json")
    content = json.loads(file.read_text())
    content["categories"] += [{"id": 100 + index, "name": f"thing {index}"} for index in range(80)]
    file.write_text(json.dumps(content))
    result = project.run_json(f"{server.build} --coco coco --keep-all --classes car --size 2")
    assert result["classes"] == {"car": 30}
    assert sum(path.startswith("/train2017/") for path, _ in server.requests) <= 2


def test_build_validates_options_before_downloading(project, server):
    assert "--size" in project.expect_error(f"{server.build} --keep-all")
    assert "nowhere does not exist" in project.expect_error(f"{server.build} --coco nowhere")
    assert "http://" in project.expect_error("fcformer-oil build --download --mirror file:///tmp --force")
    assert server.requests == []
