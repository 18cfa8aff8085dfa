"""fastfill serve"""

import ipaddress
import os
import socket
from typing import Annotated

import typer

from fastfill.cli.console import hush_transformers, say
from fastfill.cli.options import Device, Model
from fastfill.cli.startup import loading
from fastfill.deploy.server.limits import Limits
from fastfill.errors import require

GPU_WORKERS = 4  # with the network on a GPU, most of a fill is decoding, detail and encoding on the CPU


def serve(
    model: Model = None,
    segmenter: Annotated[str | None, typer.Option(help="Finds layouts and objects. [default: bundled]")] = None,
    device: Device = None,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A host name that clients use for this server. Repeatable.")
    ] = None,
    max_megabytes: Annotated[float, typer.Option(min=0.001, max=4000, help="The largest request.")] = Limits.megabytes,
    max_megapixels: Annotated[float, typer.Option(min=0.001, max=256, help="The largest image.")] = Limits.megapixels,
    queue: Annotated[int, typer.Option(min=1, help="Requests of each size held; one more gets 503.")] = Limits.queue,
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=64, help="Large requests worked on at once. [default: 1, or up to 4 with a GPU]"),
    ] = None,
    access_log: Annotated[bool, typer.Option("--access-log", help="Print a line for each request.")] = False,
) -> None:
    """Serve a model over HTTP, with a page for editing photos at / and the API's reference at /docs."""
    for module in ("fastapi", "uvicorn", "python_multipart"):
        require(module, "serve")
    hush_transformers()
    with loading():
        from fastfill.deploy.server.app import create_app, reserve, run
        from fastfill.deploy.server.workers import apart
        from fastfill.inpaint.editor import Editor
        from fastfill.runtime.devices import choose_device

    with reserve(host, port) as bound:
        address, port = bound.getsockname()[:2]
        listening = ipaddress.ip_address(address)
        editor, limits = Editor(model, segmenter=segmenter, device=device), Limits(max_megabytes, max_megapixels, queue)
        apart(lambda: (editor.model, segmenter and editor.segmenter)).result()
        workers = workers or (1 if choose_device(device).type == "cpu" else min(GPU_WORKERS, os.cpu_count() or 1))
        names = [host, *(allow_host or []), *([] if listening.is_loopback else [socket.gethostname()])]
        app = create_app(editor, limits, names, workers)
        bound.listen()
        if not listening.is_loopback:
            say("warning: there is no login, so anyone who can reach this address can use the server")
        shown = "localhost" if listening.is_unspecified else f"[{address}]" if listening.version == 6 else address
        say(f"serving on http://{shown}:{port} (Ctrl+C stops it)")
        run(app, bound, limits, access_log)
