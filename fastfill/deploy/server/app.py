"""The application, and the program that serves it."""

import socket
import warnings
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from PIL import Image

from fastfill import __version__
from fastfill.deploy.server.connection import Connection
from fastfill.deploy.server.guard import Guard, Held
from fastfill.deploy.server.limits import Limits
from fastfill.deploy.server.routes import api
from fastfill.deploy.server.schema import first_fault
from fastfill.deploy.server.turns import TakingTurns
from fastfill.deploy.server.workers import Workers
from fastfill.errors import InputError
from fastfill.inpaint.editor import Editor

PAGE = Path(__file__).parent / "page"
# Stated here because Python reads them from the system, where .js is often listed as plain text.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
LONGEST_REFUSAL = 500  # characters; a cause may quote the request


def create_app(editor: Editor, limits: Limits | None = None, hosts: Collection[str] = (), workers: int = 1) -> FastAPI:
    """Create the ASGI application, and warm its model up. It answers to IP addresses, localhost and `hosts`."""
    editor, limits, held = TakingTurns(editor), limits or Limits(), Held()
    threads = Workers(editor, workers, limits.queue)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        threads.close()

    app = FastAPI(
        title="fastfill",
        version=__version__,
        description='Requests are multipart forms, and share nothing. A refusal is JSON: {"detail": "the cause"}.',
        lifespan=lifespan,
        docs_url=None,  # FastAPI's own pages load their scripts from other sites
        redoc_url=None,
        exception_handlers={InputError: _refusal, RequestValidationError: _refusal, Exception: _failure},
    )
    app.add_middleware(Guard, limits=limits, held=held, hosts=hosts)
    app.include_router(api(editor, threads, limits, held))
    addresses = {"index.html": "/", "docs.html": "/docs"}
    for path in PAGE.iterdir():
        if path.suffix in MEDIA_TYPES:
            app.add_route(addresses.get(path.name, f"/page/{path.name}"), _constant(path))
    return app


def reserve(host: str, port: int) -> socket.socket:
    """Bind a socket without listening on it, so that a busy port is known before the model loads."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        bound = socket.socket(family, kind, protocol)  # with protocol 0, asyncio would leave Nagle's delay on
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host} port {port} ({cause}); see `host` and `port`") from error
    return bound


def run(app: FastAPI, bound: socket.socket, limits: Limits, access_log: bool) -> None:
    """Serve until SIGINT or SIGTERM, and then finish the requests that are in the queue."""
    # Pillow's limit also covers what it allocates while it reads a header. It refuses at twice this number.
    Image.MAX_IMAGE_PIXELS = int(limits.megapixels * 10**6)
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    level = "info" if access_log else "warning"
    config = uvicorn.Config(app, http=Connection, log_level=level, ws="none", server_header=False)
    uvicorn.Server(config).run([bound])


def _constant(path: Path) -> Callable[[Request], Response]:
    content = path.read_bytes()
    return lambda _: Response(content, media_type=MEDIA_TYPES[path.suffix])


async def _refusal(_: Request, error: Exception) -> Response:
    cause = first_fault(error.errors()) if isinstance(error, RequestValidationError) else str(error)
    return JSONResponse({"detail": " ".join(cause[:LONGEST_REFUSAL].splitlines())}, 422)


async def _failure(_: Request, error: Exception) -> Response:
    cause = f"the server failed with {type(error).__name__}; its log has the details"
    return JSONResponse({"detail": cause}, 500, {"Connection": "close"})  # as uvicorn will, once it has logged it
