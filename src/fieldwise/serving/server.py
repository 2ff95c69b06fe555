"""Listening on a port."""

import socket
from collections.abc import Callable
from ipaddress import ip_address
from pathlib import Path
from threading import Event, Thread

import uvicorn
from fastapi import FastAPI

from fieldwise.errors import FieldwiseError, warn
from fieldwise.serving.app import create_app
from fieldwise.serving.live import LiveModel

_SECONDS_TO_FINISH = 8  # within the 10 after which Docker follows SIGTERM with SIGKILL


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise FieldwiseError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None
    # Connections inherit this. Without it, asyncio holds each response's body back for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_app(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM; requests under way then have some seconds to finish."""
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, proxy_headers=False, timeout_graceful_shutdown=_SECONDS_TO_FINISH
    )
    uvicorn.Server(config).run([listener])


def serve(path: Path, host: str, port: int, token: bytes | None, note: Callable[[str], None]) -> None:
    """The port is taken first, so that a busy one fails at once. Nothing is answered until the model is warm."""
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if token is None and not ip_address(address).is_loopback:
            warn(f"Anyone who can reach {address} can use this model. Set FIELDWISE_TOKEN or --token-file.")
        live, stop = LiveModel(path, note), Event()
        app = create_app(live, token)
        Thread(target=live.follow, args=[stop], daemon=True).start()
        note(f"Serving {path} at http://{f'[{address}]' if ':' in address else address}:{port} (try /docs)")
        try:
            run_app(app, listener)
        finally:
            stop.set()
