"""The deadlines that an ASGI application cannot keep, since it neither sees headers arrive nor can drop a client."""

import asyncio
import json
import socket
from contextlib import suppress
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fastfill.deploy.server.forms import CUT_SHORT
from fastfill.deploy.server.limits import STALL_SECONDS, STRIDE

STOP_SECONDS = 10  # for the rest of an upload, and for a whole reply, once the server is stopping
MOST_HEADER_BYTES = 64_000
MOST_AWAITED = 256  # clients that the server waits for, to send or to read; each takes one of its open files


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, for its option `http`. It drops a client that keeps the server waiting."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._uploading = self._answering = self._pipelined = self._stopping = False
        self._header_bytes, self._heard = 0, self.loop.time()
        # With these, writing pauses whenever a byte is left over, and resumes as the client reads. The kernel would
        # otherwise take megabytes at once and then nothing for minutes, as if a slow reader had stopped.
        transport.set_write_buffer_limits(0)
        with suppress(AttributeError, OSError):  # not every system has it
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, STRIDE)
        self._allow("headers", STALL_SECONDS)
        awaited = [each for each in self.connections if isinstance(each, Connection) and each._is_awaited()]
        if len(awaited) > MOST_AWAITED:
            min(awaited, key=lambda each: each._heard).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in self._timers.values():
            timer.cancel()

    def data_received(self, data: bytes) -> None:
        if self._pipelined:
            return
        self._heard = self.loop.time()
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MOST_HEADER_BYTES:
            self._refuse(431, f"the headers are over the limit of {MOST_HEADER_BYTES // 1000} kB")

    def eof_received(self) -> None:
        if self._uploading and not self.cycle.response_started:
            self._refuse(400, CUT_SHORT)

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if self._answering:
            # uvicorn would queue any number of these, and stop noticing whether the client is still there. The
            # connection closes after the reply in hand, and HTTP has the client send the others again.
            self._pipelined, self.cycle.keep_alive = True, False
            return
        self._uploading = self._answering = True
        self._met("headers")
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self._uploading:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._uploading = False
        self._met("upload")
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._answering = False
        self._allow("headers", STALL_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._allow("reply", STOP_SECONDS if self._stopping else STALL_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._heard = self.loop.time()
        if not self._stopping:
            self._met("reply")

    def shutdown(self) -> None:
        super().shutdown()
        self._stopping = True
        if self._uploading:
            self._allow("upload", STOP_SECONDS)
        if self._met("reply"):
            self._allow("reply", STOP_SECONDS)

    def _is_awaited(self) -> bool:
        return (self._uploading or bool(self._timers)) and not self.transport.is_closing()

    def _allow(self, step: str, seconds: float) -> None:
        """Drop the client in `seconds`, unless `step` has a deadline already or is `_met` by then."""
        if step not in self._timers:
            self._timers[step] = self.loop.call_later(seconds, self.transport.abort)

    def _met(self, step: str) -> bool:
        """Lift the deadline of `step`, and say whether it had one."""
        if timer := self._timers.pop(step, None):
            timer.cancel()
        return timer is not None

    def _refuse(self, status: int, cause: str) -> None:
        body = json.dumps({"detail": cause})
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{head}\r\n\r\n{body}".encode())
        self.transport.close()
