"""One raw row from Python beside the peers, and over HTTP beside an empty FastAPI route. The rows are generated."""

import json
import re
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from statistics import median

import numpy as np
import polars as pl
import workload
from common import WORK, Row, run_peer, show

import fieldwise as fw

N_TRAINING_ROWS = 200_000
N_PEER_ROWS = 10_000  # Fewer rows make the peers' vocabularies smaller, and so can only help them.
N_CONNECTIONS = 8
N_ROUNDS = 5
EMPTY_SERVER = """
import sys
from fastapi import FastAPI
from fieldwise.serving.server import listen, run_app

app = FastAPI()

@app.post("/predict")
async def empty():
    return {}

listener = listen("127.0.0.1", 0)
print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
run_app(app, listener)
"""


def microseconds(score: Callable[[dict], object], rows: list[dict]) -> float:
    """The median over rows that are each scored once."""
    score(rows[0])
    times = []
    for row in rows[1:]:
        start = time.perf_counter()
        score(row)
        times.append(time.perf_counter() - start)
    return median(times) * 1e6


@contextmanager
def server(*arguments: object) -> Iterator[int]:
    """The port of a server on loopback."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(int(found[1]) for line in process.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
        finally:
            process.terminate()


def load(port: int, requests: list[bytes], seconds: float) -> list[float]:
    """Each request's latency, on kept-alive connections that send again as soon as they have their answer."""
    latencies, coming = [], cycle(requests)
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(N_CONNECTIONS):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            selector.register(connection, selectors.EVENT_READ, [time.perf_counter(), b""])
            connection.sendall(next(coming))
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            for key, _ in selector.select():
                key.data[1] += key.fileobj.recv(4096)
                if key.data[1].endswith(b"}"):
                    assert key.data[1].startswith(b"HTTP/1.1 200"), key.data[1]
                    latencies.append(time.perf_counter() - key.data[0])
                    key.data[:] = time.perf_counter(), b""
                    key.fileobj.sendall(next(coming))
    return latencies


def over_http(model_path: object, rows: list[dict]) -> Iterator[Row]:
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    requests = [head % len(body) + body for body in (json.dumps({"rows": [row]}).encode() for row in rows)]
    with server("-m", "fieldwise", "serve", model_path, "--port", 0) as ours, server("-c", EMPTY_SERVER) as empty:
        start = time.process_time()
        rounds = [[load(port, requests, 1) for port in (ours, empty)] for _ in range(1 + N_ROUNDS)][1:]
        busy = (time.process_time() - start) / (2 + 2 * N_ROUNDS)  # Near 1, the client would be the limit.
    latencies = [np.concatenate(own) for own in zip(*rounds, strict=True)]
    rates, tails = [len(own) / N_ROUNDS for own in latencies], [np.quantile(own, 0.99) * 1e3 for own in latencies]
    note = f"{N_CONNECTIONS} connections on loopback; one process each, in turns of 1 s; client {busy:.0%} busy"
    yield Row("Serve one-row FM requests", rates[0], "empty FastAPI route", rates[1], "requests/s", note)
    yield Row("The same, p99", tails[0], "empty FastAPI route", tails[1], "ms")


def measure() -> Iterator[Row]:
    train = workload.write(WORK / f"train-{N_TRAINING_ROWS}.csv", N_TRAINING_ROWS, seed=0)
    rows = pl.read_csv(workload.write(WORK / "one-row-20000.csv", 20_000, seed=1)).drop("label").to_dicts()
    (WORK / "one-row.json").write_text(json.dumps(rows))
    settings = {"learning_rate": 0.02, "l2": 0.1, "max_epochs": 1, "early_stopping": False}
    fw.FMClassifier(n_factors=16, **settings).fit(train, "label").save(WORK / "one-row.fw")
    fm, ffm = fw.load(WORK / "one-row.fw"), fw.FFMClassifier(n_factors=4, **settings).fit(train, "label")

    printed = run_peer("run_one_row.py", train, N_PEER_ROWS, WORK / "one-row.json")
    peers = {name: seconds * 1e6 for name, seconds in json.loads(printed.splitlines()[-1]).items()}
    coded, ours = peers.pop("coded"), microseconds(fm.predict_proba, rows)
    job, fastest = "Score one raw 39-column row", min(peers, key=peers.__getitem__)
    for name, theirs in peers.items():
        yield Row(f"{job}, FM k=16", ours, name, theirs, "µs", "the fastest peer" if name == fastest else "")
    yield Row(f"{job}, FM k=16", ours, "LightGBM", coded, "µs", "not raw: its caller maps values to codes")
    yield Row(f"{job}, FFM k=4", microseconds(ffm.predict_proba, rows), fastest, peers[fastest], "µs")

    candidates = [{name: row[name] for name in ("C37", "C38", "C39")} for row in rows[:1000]]
    for name, model in ("FM", fm), ("FFM", ffm):
        ranked = microseconds(lambda row, model=model: model.rank(row, candidates), rows[:30])
        joined = microseconds(model.predict_proba, [[row | own for own in candidates] for row in rows[:30]])
        yield Row(f"Rank 1,000 candidates of 3 columns, {name}", ranked, "our 1,000 whole rows", joined, "µs")
    yield from over_http(WORK / "one-row.fw", rows)


if __name__ == "__main__":
    show(measure())
