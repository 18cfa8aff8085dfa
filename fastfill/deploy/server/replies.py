"""A reply that takes little memory, however slowly it is read."""

import asyncio
from tempfile import SpooledTemporaryFile

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fastfill.deploy.server.guard import departure
from fastfill.deploy.server.limits import IN_MEMORY, STRIDE


class Reply(Response):
    """Sent a stride at a time, each once the last has gone. Make it off the event loop, since it may write a file."""

    def __init__(self, content: bytes, media_type: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(headers={"Content-Length": str(len(content)), **(headers or {})}, media_type=media_type)
        self._file, self._length = SpooledTemporaryFile(), len(content)  # noqa: SIM115 (it is closed once sent)
        if len(content) > IN_MEMORY:
            self._file.rollover()
        self._file.write(content)
        self._file.seek(0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        left, more = asyncio.create_task(departure(receive)), True
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while more and not left.done():
                body = self._file.read(STRIDE)
                more = self._file.tell() < self._length
                await send({"type": "http.response.body", "body": body, "more_body": more})
                await asyncio.sleep(0)  # a fast reader never makes `send` wait, and would have the loop to itself
        finally:
            left.cancel()
            self._file.close()
