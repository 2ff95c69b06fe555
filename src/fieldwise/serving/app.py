"""The HTTP routes."""

import hmac
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import cache, partial
from time import perf_counter
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect

from fieldwise.errors import FieldwiseError
from fieldwise.features.unseen import Watch
from fieldwise.models.model import Model
from fieldwise.serving import answers, openapi
from fieldwise.serving.answers import MAX_BODY_BYTES, TooLarge
from fieldwise.serving.live import LiveModel
from fieldwise.serving.metrics import Metrics

Answer = Callable[[Model, Any, Watch], dict[str, list]]
# A shorter body is answered on the event loop, since handing it to a thread would cost more than the answer.
_SHORT_BODY = 2**13


def _check_token(request: Request, token: bytes | None) -> None:
    if token is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), token):
        raise HTTPException(401, "Send the header 'Authorization: Bearer TOKEN'.", {"WWW-Authenticate": "Bearer"})


async def _read(request: Request) -> bytes:
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send fewer rows.")
            chunks.append(chunk)
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    return b"".join(chunks)


def _respond(answer: Answer, model: Model, body: bytes, metrics: Metrics) -> tuple[Response, int]:
    """The response, and the length of its lists."""
    try:
        parsed = from_json(body, cache_strings="keys")
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON: {error}.") from None
    try:
        result = answer(model, parsed, partial(metrics.count_values, model))
    except FieldwiseError as error:
        raise HTTPException(413 if isinstance(error, TooLarge) else 422, str(error)) from None
    return Response(to_json(result), media_type="application/json"), len(next(iter(result.values())))


def _endpoint(
    route: str, answer: Answer, live: LiveModel, metrics: Metrics, token: bytes | None, short_body: int
) -> Callable[[Request], Awaitable[Response]]:
    seconds, rows = metrics.seconds.labels(route), metrics.rows.labels(route)
    requests = cache(lambda status: metrics.requests.labels(route, status))

    async def endpoint(request: Request) -> Response:
        start, status = perf_counter(), 500
        try:
            _check_token(request, token)
            body = await _read(request)
            work = answer, live.loaded.model, body, metrics
            response, n_rows = _respond(*work) if len(body) < short_body else await run_in_threadpool(_respond, *work)
            status = 200
            rows.inc(n_rows)
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            requests(status).inc()
            seconds.observe(perf_counter() - start)

    return endpoint


def create_app(live: LiveModel, token: bytes | None = None) -> FastAPI:
    """The docs page takes its scripts from this server, and not from a CDN."""
    app, metrics = FastAPIOffline(title="fieldwise", redoc_url=None), Metrics(live)
    app.openapi = lambda: openapi.describe(live.loaded.model, token is not None)  # type: ignore[method-assign]
    for route, answer, short_body in (
        ("/predict", answers.predict, _SHORT_BODY),
        ("/rank", answers.rank, _SHORT_BODY),
        ("/recommend", answers.recommend, 0),  # Its work grows with the catalogue.
        ("/similar", answers.similar, 0),
    ):
        app.add_route(route, _endpoint(route, answer, live, metrics, token, short_body), ["POST"])

    @app.get("/health")
    async def health() -> dict[str, Any]:
        loaded = live.loaded
        return {
            "status": "ok",
            "model": loaded.model.settings["model"],
            "loaded_at": datetime.fromtimestamp(loaded.at, UTC),
            "stale": loaded.is_stale,
        }

    @app.get("/metrics")
    async def report(request: Request) -> Response:
        _check_token(request, token)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def home() -> Response:
        return RedirectResponse("docs")

    return app
