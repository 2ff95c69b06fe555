"""`fieldwise serve` as a process of its own, on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import httpx
import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.serving.answers import MAX_BODY_BYTES, MAX_ROWS

TOKEN = "a-test-token"
ROW = {"user": "u1", "item": "i2", "city": "Oslo", "price": 9.5, "tags": ["a", "b"]}


@pytest.fixture(scope="module")
def models():
    X = clicks(300).drop("score").with_columns(tags=pl.Series([["a"], ["a", "b"], []] * 100))
    return [fw.FMClassifier(**QUICK, user="user", item="item", random_state=seed).fit(X, "clicked") for seed in (0, 1)]


@contextmanager
def serving(path, *flags, **variables):
    """A client of the server, and the file that has its stderr, with a line for each import."""
    log = path.with_suffix(".log")
    command = [sys.executable, "-X", "importtime", "-m", "fieldwise", "serve", path, "--port", "0", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "FIELDWISE_TOKEN"} | variables
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, env=environment) as process:
        try:
            wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None, 120)
            assert process.poll() is None, log.read_text()[-2000:]
            url = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client, log
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and "Traceback" not in log.read_text()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    models[0].save(path := tmp_path_factory.mktemp("server") / "model.fw")
    with serving(path, FIELDWISE_TOKEN=TOKEN) as (client, log):
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        yield client, log


@pytest.fixture
def client(server):
    return server[0]


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_predictions_are_those_of_the_batch_path(client, models):
    for n_rows in 0, 1, 500:
        X = clicks(500, seed=1).with_columns(tags=pl.lit(["b", "new"])).head(n_rows)
        answer = client.post("/predict", json={"rows": X.to_dicts()}).json()
        assert answer == {"predictions": models[0].predict_proba(X)[:, 1].tolist()}


def test_rank(client, models):
    candidates = [{"item": f"i{i}"} for i in range(9)]
    answer = client.post("/rank", json={"context": ROW, "candidates": candidates}).json()
    expected = models[0].predict_proba(pl.DataFrame([ROW | own for own in candidates]))[:, 1]
    assert answer == {"order": (-expected).argsort().tolist(), "predictions": pytest.approx(expected, abs=1e-6)}


def test_recommend(client, models):
    options = {"top": 3, "context": {"city": "Lima"}, "candidates": ["i1", "i2", "i3", "i4"], "include_seen": True}
    answer = client.post("/recommend", json={"users": ["u1", "new"], **options}).json()
    assert answer == {"recommendations": models[0].recommend(["u1", "new"], **options).to_dicts()}
    assert len(answer["recommendations"]) == 6
    first, second = (line["item"] for line in answer["recommendations"][:2])
    answer = client.post("/recommend", json={"users": ["u1"], "exclude": [first], **options}).json()
    assert answer["recommendations"][0]["item"] == second
    answer = client.post("/similar", json={"items": [first], "top": 2}).json()
    assert answer == {"similar": models[0].similar_items(first, 2).to_dicts()}


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("/predict", {"rows": [ROW, ROW | {"price": "cheap"}]}, 422, "row 1, column 'price': 'cheap' is not a number"),
        ("/predict", {"rows": [ROW, ROW | {"price": 1e300}]}, 422, "row 1, column 'price'"),
        ("/predict", {"rows": [ROW, {"user": "u1"}]}, 422, "row 1 has no column 'city', 'item', 'price', 'tags'"),
        ("/predict", {"rows": [ROW, ROW | {"city": ["Oslo"]}]}, 422, "row 1, column 'city'"),
        ("/predict", {"rows": [ROW, ROW | {"city": {"name": "Oslo"}}]}, 422, "row 1, column 'city'"),
        ("/predict", {"rows": [ROW, ROW | {"tags": [["a"]]}]}, 422, "row 1, column 'tags'"),
        ("/predict", {"rows": [ROW, ROW | {"tags": "a|b"}]}, 422, "row 1, column 'tags'"),
        ("/predict", {"rows": [ROW, 7]}, 422, "row 1 must be an object"),
        ("/predict", {"rows": "model.fw"}, 422, "must be a list"),
        ("/predict", {"rows": [], "row": []}, 422, "unknown key 'row'"),
        ("/predict", [ROW], 422, "a JSON object with 'rows'"),
        ("/predict", {"rows": [{}] * (MAX_ROWS + 1)}, 413, "the limit is 10,000"),
        ("/rank", {"context": ROW, "candidates": [{"price": 1}, {"price": "x"}]}, 422, "candidate 1, column 'price'"),
        ("/rank", {"context": ROW, "candidates": ["model.fw"]}, 422, "candidate 0 must be an object"),
        ("/rank", {"context": None, "candidates": []}, 422, "must be an object"),
        ("/recommend", {"users": None}, 422, "must be a list"),
        ("/recommend", {"users": ["u1", {"user": "u2"}]}, 422, "user 0 must be an object"),
        ("/recommend", {"users": ["u1"], "top": 0}, 422, "'top' must be"),
        ("/recommend", {"users": ["u1"], "seen": "model.fw"}, 422, "'seen' must be a list"),
        ("/similar", {"items": ["no such item"]}, 422, "'no such item' is unknown"),
        ("/recommend", {"users": ["u1"] * 101}, 413, "the limit is 100"),
    ],
)
def test_a_bad_request_is_named(client, route, body, status, message):
    response = client.post(route, json=body)
    assert response.status_code == status and message in response.json()["detail"]


@pytest.mark.parametrize("body", [b"", b'{"rows": [', b"\xff", b"[" * 5000, b'{"rows": [{"user": "\\ud800"}]}'])
def test_a_body_that_is_not_json(client, body):
    assert client.post("/predict", content=body).status_code == 400


def test_the_body_limit_holds_with_and_without_a_length(client):
    body = b'{"rows": []}'.ljust(MAX_BODY_BYTES)
    assert client.post("/predict", content=body).status_code == 200
    for content in body + b" ", iter([body, b" "]):
        response = client.post("/predict", content=content)
        assert response.status_code == 413 and "8,388,608 bytes" in response.text


def test_the_token_guards_all_but_health_and_the_description(client):
    for value in b"", b"Bearer", b"Bearer wrong", f"Basic {TOKEN}".encode(), b"Bearer \xe9":
        headers = {"Authorization": value}
        refused = [client.post(route, json={}, headers=headers) for route in ("/predict", "/rank", "/recommend")]
        for response in *refused, client.get("/metrics", headers=headers):
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    for route in "/health", "/docs", "/openapi.json":
        assert client.get(route, headers={"Authorization": ""}).status_code == 200


def test_metrics_count_requests_and_rows(client):
    before = samples(client)
    client.post("/predict", json={"rows": [ROW] * 3})
    client.post("/predict", json={"rows": [{}]})
    grown = {key: value - before.get(key, 0) for key, value in samples(client).items()}
    assert grown["fieldwise_requests_total", "/predict", "200"] == 1
    assert grown["fieldwise_requests_total", "/predict", "422"] == 1
    assert grown["fieldwise_rows_total", "/predict"] == 3
    assert grown["fieldwise_request_seconds_count", "/predict"] == 2


def test_metrics_count_the_unseen_values_of_each_column(client):
    before, stranger = samples(client), ROW | {"user": "stranger"}
    client.post("/predict", json={"rows": [stranger, ROW, stranger]})
    client.post("/rank", json={"context": ROW, "candidates": [{"user": "stranger"}, {"user": ROW["user"]}]})
    grown = {key: value - before.get(key, 0) for key, value in samples(client).items()}
    assert (grown["fieldwise_values_total", "user"], grown["fieldwise_unseen_values_total", "user"]) == (5, 3)
    assert (grown["fieldwise_values_total", "city"], grown["fieldwise_unseen_values_total", "city"]) == (4, 0)


def test_the_page_lists_the_columns_and_needs_no_other_host(client):
    described = client.get("/openapi.json")
    row = described.json()["components"]["schemas"]["Row"]
    assert row["required"] == sorted(ROW)
    assert [row["properties"][name]["type"][0] for name in ("user", "price", "tags")] == ["string", "number", "array"]
    assert "Oslo" not in described.text
    links = re.findall(r'(?:src|href)="([^"]+)"', client.get("/", follow_redirects=True).text)
    assert links and all(link.startswith("/") and client.get(link).status_code == 200 for link in links)


def test_it_loads_neither_scikit_learn_nor_torch(server):
    imported = set(re.findall(r"\| +(\w+)$", server[1].read_text(), re.MULTILINE))
    assert "fastapi" in imported and not imported & {"sklearn", "torch", "ray"}


def test_a_replaced_file_is_picked_up_and_a_damaged_one_is_not(models, tmp_path):
    old, new = (model.predict_proba(ROW)[0, 1] for model in models)
    path, stop, answers = tmp_path / "model.fw", Event(), []
    models[0].save(path)
    with serving(path) as (client, log), ThreadPoolExecutor(1) as pool:

        def ask():
            while not stop.wait(0.002):
                answers.append(client.post("/predict", json={"rows": [ROW]}).json()["predictions"][0])

        asking, whole = pool.submit(ask), path.read_bytes()
        try:
            wait_until(lambda: answers)
            models[1].save(path)
            wait_until(lambda: answers[-1] == new)
            path.write_bytes(whole[: len(whole) // 2])
            wait_until(lambda: client.get("/health").json()["stale"])
            assert client.post("/predict", json={"rows": [ROW]}).json()["predictions"] == [new]
            path.unlink()
            wait_until(lambda: "No such file" in log.read_text())
            path.write_bytes(whole)
            wait_until(lambda: answers[-1] == old)
        finally:
            stop.set()
        asking.result()
        assert set(answers) == {old, new} and not client.get("/health").json()["stale"]
        assert samples(client)["fieldwise_model_reloads_total", "loaded"] == 2
        assert "Keeping the old model" in log.read_text()


WARM = """
import sys
from numba.core.dispatcher import Dispatcher
from fieldwise.serving import answers
from fieldwise.serving.live import LiveModel
from pathlib import Path

def compiled():
    found = {k for name, m in list(sys.modules.items()) if "fieldwise" in name for k in vars(m).values()
             if isinstance(k, Dispatcher)}
    return {(kernel.__name__, signature) for kernel in found for signature in kernel.signatures}

model, row = LiveModel(Path(sys.argv[1]), print).loaded.model, eval(sys.argv[2])
warm = compiled()
answers.predict(model, {"rows": [row, row | {"price": "1e3", "user": 1e-9, "tags": ["new", 7.5]}]})
answers.predict(model, {"rows": [row, row | {"price": 1e3, "user": "Al"}]})
answers.rank(model, {"context": row, "candidates": [{"item": "i1"}, {"item": None}]})
answers.recommend(model, {"users": ["u1", "u2"], "candidates": ["i1", "new"], "context": {"price": 3}})
assert warm and compiled() == warm, compiled() - warm
"""


def test_no_request_needs_a_kernel_that_is_not_warm(models, tmp_path):
    models[0].save(tmp_path / "model.fw")
    subprocess.run([sys.executable, "-c", WARM, tmp_path / "model.fw", repr(ROW)], check=True)


def test_mistakes_at_the_start(cli, tmp_path, monkeypatch):
    (tmp_path / "model.fw").write_text("not a model")
    (tmp_path / "token").write_text("\n")
    assert "not a fieldwise model" in cli("serve", "model.fw", "--port", 0, status=2).err
    assert "must hold one token" in cli("serve", "model.fw", "--port", 0, "--token-file", "token", status=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in cli("serve", "model.fw", "--port", taken.getsockname()[1], status=2).err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.delitem(sys.modules, "fieldwise.serving.server")
    assert "pip install 'fieldwise[serve]'" in cli("serve", "model.fw", "--port", 0, status=2).err


def test_a_token_file_takes_the_place_of_the_variable(cli, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("fieldwise.serving.server.serve", lambda *arguments: calls.append(arguments[1:4]))
    monkeypatch.setenv("FIELDWISE_TOKEN", "other")
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    cli("serve", "model.fw", "--token-file", "token")
    assert calls == [("127.0.0.1", 8000, TOKEN.encode())]


def test_a_stalled_request_does_not_keep_it_from_stopping(models, tmp_path, monkeypatch, request):
    from fieldwise.serving import server
    from fieldwise.serving.app import create_app
    from fieldwise.serving.live import LiveModel

    def stall(port):
        with socket.create_connection(("127.0.0.1", port), timeout=30) as client:
            client.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n")
            client.sendall(b"Content-Type: application/json\r\nExpect: 100-continue\r\n\r\n")
            client.recv(100)  # The server now waits for the body.
            signal.raise_signal(signal.SIGINT)
            return has_stopped.wait(30)

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    monkeypatch.setattr(server, "_SECONDS_TO_FINISH", 0.2)
    models[0].save(path := tmp_path / "model.fw")
    app, has_stopped = create_app(LiveModel(path, print), None), Event()
    with server.listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as pool:
        stalling = pool.submit(stall, listener.getsockname()[1])
        with pytest.raises(KeyboardInterrupt):
            server.run_app(app, listener)
        has_stopped.set()
    assert stalling.result()
