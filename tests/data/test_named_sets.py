import gzip
import hashlib
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from thinwire.data import cache, named_sets
from thinwire.errors import InputError

HEART = b"+1 1:0.5 13:1\n-1 2:1\n" * 135


def test_digits(load):
    data = load("digits", agents=10, partition="by-class")
    assert (data.train.inputs.shape, data.test.inputs.shape, data.shared_test) == ((1437, 64), (360, 64), True)
    assert (data.train.inputs.min(), data.train.inputs.max()) == (0, 1)
    assert data.train.targets.tolist() == np.repeat(range(10), data.train.sizes).tolist()
    assert set(np.bincount(data.test.targets)) <= {34, 35, 36, 37}
    other = load("digits", test_share=0.5)
    assert len(other.train.targets) + len(other.test.targets) == 1797


@pytest.mark.parametrize("name", ["digits", "Digits"])
def test_a_set_that_is_named_as_its_own_test_set_does_not_train_on_those_rows(load, name):
    data = load("digits", test=name)
    assert len(data.train.targets) + len(data.test.targets) == 1797
    assert np.array_equal(data.test.inputs, load("digits").test.inputs)


def test_breast_cancer(load):
    data = load("breast-cancer")
    assert (data.train.inputs.shape, data.train.inputs[0, 0], data.test) == ((569, 30), 17.99, None)
    np.testing.assert_allclose(load("breast-cancer", standardize=True).train.inputs.std(axis=0), 1)


def test_leaf_synthetic_has_the_papers_sizes(load):
    data = load("leaf-synthetic", partition="by-user", agents=None)
    sizes = sorted(data.train.sizes, reverse=True)
    assert (data.agents, sizes[:3], sizes[-1], sum(sizes)) == (25, [470, 403, 91], 3, 1443)
    assert (data.schema.input_shape, len(data.schema.classes), len(data.test.sizes)) == ((1000,), 5, 25)
    largest = np.split(data.train.inputs, np.cumsum(data.train.sizes))[data.train.sizes.argmax()]
    np.testing.assert_allclose(largest.var(axis=0), np.arange(1, 1001) ** -1.2, rtol=0.3)


@pytest.mark.usefixtures("real_data")
def test_real_mnist(load):
    data = load("mnist", agents=10, partition="by-class")
    a, b = data.schema.pixel_scale
    assert (data.train.inputs.shape, data.train.inputs.dtype) == ((60_000, 1, 28, 28), np.uint8)
    assert (data.train.sizes[:2].tolist(), data.test.targets[:3].tolist()) == ([5923, 6742], [7, 2, 1])
    assert a * data.train.inputs.mean() + b == pytest.approx(0, abs=1e-3)


def test_real_femnist(load, real_data):
    data = load(str(min((real_data / "femnist/test").iterdir())), partition="by-user", agents=2)
    assert (data.schema.input_shape, data.schema.pixel_scale) == ((1, 28, 28), (1 / 255, 0))
    assert np.median(data.train.inputs) == 255  # the background is white


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize(
    ("name", "shape"),
    [("a1a", (1605, 119)), ("w1a", (2477, 300)), ("mushrooms", (8124, 112)), ("heart_scale", (270, 13))],
)
def test_real_libsvm(load, name, shape):
    data = load(name)
    assert (data.train.inputs.shape, set(data.train.targets), data.test) == (shape, {0, 1}, None)


@pytest.mark.usefixtures("real_data")
def test_a_named_test_file(load):
    assert load("a1a", test="a9a.t", features=123).test.inputs.shape == (16_281, 123)


@pytest.fixture
def server(monkeypatch):
    state = SimpleNamespace(files={}, requests=[], missing_bytes=0, failures=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            body = state.files.get(self.path[1:], b"")
            self.send_response(503 if len(state.requests) <= state.failures else 200 if body else 404)
            self.send_header("Content-Length", str(len(body) + state.missing_bytes))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        state.url = f"http://127.0.0.1:{httpd.server_port}/"
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(named_sets, "LIBSVM_URL", state.url)
        monkeypatch.setattr(named_sets, "FEMNIST_URL", state.url)
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield state
        httpd.shutdown()


def idx(*shape, claimed=None):
    header = struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *(claimed or shape))
    return gzip.compress(header + bytes(range(np.prod(shape))))


IMAGES = dict(zip(named_sets.IDX_FILES, [idx(3, 2, 2), idx(3), idx(2, 2, 2), idx(2)], strict=True))


def cached(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.suffix != ".lock")


def test_a_download_is_cached(load, server, tmp_path):
    server.files["heart_scale"] = HEART
    assert load("heart_scale").train.inputs.shape == load("heart_scale").train.inputs.shape == (270, 13)
    assert (server.requests, cached(tmp_path)) == (["/heart_scale"], ["heart_scale"])


def test_a_download_is_tried_again_and_shows_its_progress(load, server, capsys):
    server.files["heart_scale"], server.failures = HEART, 2
    assert load("heart_scale").train.inputs.shape == (270, 13)
    assert len(server.requests) == 3
    assert "2.8/2.8 kB" in capsys.readouterr().err


def test_downloads_that_start_together_fetch_once(server, monkeypatch):
    server.files["heart_scale"], find, barrier = HEART, cache.find, threading.Barrier(3, timeout=20)

    def find_together(name):
        found = find(name)
        barrier.wait()
        return found

    monkeypatch.setattr(cache, "find", find_together)
    with ThreadPoolExecutor(3) as pool:
        fetched = list(pool.map(lambda _: cache.fetch("libsvm", server.url, {"heart_scale": None}), range(3)))
    assert ([path.read_bytes() for [path] in fetched], server.requests) == ([HEART] * 3, ["/heart_scale"])


@pytest.mark.parametrize(
    ("body", "missing_bytes", "cause"),
    [(HEART[:-7], 0, "270 rows by 13, but this is 269"), (HEART, 9, "IncompleteRead"), (b"", 0, "404")],
    ids=["short", "cut off", "absent"],
)
def test_a_failed_download_leaves_nothing_and_says_what_to_do(load, server, tmp_path, body, missing_bytes, cause):
    server.files["heart_scale"], server.missing_bytes = body, missing_bytes
    with pytest.raises(InputError, match=rf"(?s){cause}.*put these files in \$THINWIRE_DATA.libsvm.*/heart_scale"):
        load("heart_scale")
    assert cached(tmp_path) == []


def test_a_femnist_download_must_have_all_its_rows(load, server, tmp_path):
    pq.write_table(pa.table({"character": [1]}), tmp_path / "short")
    server.files[named_sets.FEMNIST_FILE] = (tmp_path / "short").read_bytes()
    with pytest.raises(InputError, match="it has 1 rows, not 814,277"):
        load("femnist")
    assert cached(tmp_path) == []


def test_image_downloads_must_match_their_hashes(load, server, tmp_path, monkeypatch):
    server.files = IMAGES
    known = replace(named_sets.IMAGE_SETS["mnist"], url=server.url)
    monkeypatch.setitem(named_sets.IMAGE_SETS, "mnist", known)
    with pytest.raises(InputError, match=r"(?s)does not match.*t10k-labels-idx1-ubyte\.gz"):
        load("mnist")
    assert cached(tmp_path) == []
    hashes = tuple(hashlib.sha256(content).hexdigest() for content in IMAGES.values())
    monkeypatch.setitem(named_sets.IMAGE_SETS, "mnist", replace(known, hashes=hashes))
    assert load("mnist").train.inputs[1].tolist() == [[[4, 5], [6, 7]]]


def test_local_images_are_checked_by_structure(load, write, tmp_path, monkeypatch):
    monkeypatch.setenv("THINWIRE_DATA", str(tmp_path / "home"))
    for name, content in IMAGES.items():
        write(f"home/fashion-mnist/{name}", content)
    assert load("fashion-mnist").test.targets.tolist() == [0, 1]
    write(f"home/fashion-mnist/{named_sets.IDX_FILES[0]}", idx(3, 2, 2, claimed=(4 * 10**9, 2, 2)))
    with pytest.raises(InputError, match="header claims 16,000,000,000 bytes, and it holds 12"):
        load("fashion-mnist")
