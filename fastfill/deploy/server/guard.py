"""Which requests get in. These checks see a request before any of its body is read."""

import asyncio
import ipaddress
import time
from collections.abc import Collection
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastfill.deploy.server.limits import STALL_SECONDS, STRIDE, Limits

LINGER_SECONDS = 5  # how long the rest of a refused upload is read and dropped

_REPLY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

Held = dict[object, float]
"""The bytes of each request that is uploading, waiting, running or being answered. Only the event loop touches this."""


def busy(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause}; try again shortly", {"Retry-After": "1"})


async def departure(receive: Receive) -> None:
    """Wait until the client has left."""
    while (await receive())["type"] != "http.disconnect":
        pass


class Guard:
    """ASGI middleware: refuses other sites, bounds uploads in bytes and time, and marks every reply as private."""

    def __init__(self, app: ASGIApp, limits: Limits, held: Held, hosts: Collection[str]) -> None:
        self.app, self.limits, self.held = app, limits, held
        self.hosts = {"localhost", *map(_host_name, hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers, posted = Headers(scope=scope), scope["method"] == "POST"
        exchange = _Exchange(receive, send, self.limits, self.held, has_body=posted)
        try:
            self._check_site(scope["method"], headers)
            if posted:
                exchange.check_room(int(headers.get("content-length", 0)))
                self.held[exchange] = 0
        except HTTPException as refusal:
            reply = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await reply(scope, receive, exchange.send)
        try:
            await self.app(scope, exchange.receive, exchange.send)
        finally:
            self.held.pop(exchange, None)

    def _check_site(self, method: str, headers: Headers) -> None:
        # Another site can point a name of its own at this machine, and is then the same origin to a browser.
        host = headers.get("host", "localhost")
        if (name := _host_name(host)) not in self.hosts and not _is_address(name):
            raise HTTPException(
                403, f"this server does not answer to the name {name[:100]!r}; its operator can allow that name"
            )
        if "sec-fetch-site" in headers:
            followed_a_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
            own = followed_a_link or headers["sec-fetch-site"] in ("same-origin", "none")
        else:  # a program, an old browser, or plain HTTP to another machine
            own = "origin" not in headers or headers["origin"].partition("://")[2].lower() == host.lower()
        if not own:
            raise HTTPException(403, "a page from another site may not use this server")


class _Exchange:
    """One request's body on its way in, and its reply on the way out."""

    def __init__(self, receive: Receive, send: Send, limits: Limits, held: Held, has_body: bool) -> None:
        self._receive, self._send, self._limits, self._held = receive, send, limits, held
        self._unread, self._bytes = has_body, 0
        self._deadline = time.monotonic() + STALL_SECONDS

    def check_room(self, count: int) -> None:
        """Refuse an upload of `count` bytes. Others count by what they have sent, so a trickle takes no room."""
        most = self._limits.megabytes * 10**6
        if count > most:
            raise HTTPException(413, f"the request is over this server's limit of {self._limits.megabytes:g} MB")
        others = sum(min(each, most) for exchange, each in self._held.items() if exchange is not self)
        if others + count > self._limits.queue * most:
            raise busy("the server holds all the uploads and replies that it has room for")

    async def receive(self) -> Message:
        if not self._unread:
            return await self._receive()
        try:
            message = await asyncio.wait_for(self._receive(), self._deadline - time.monotonic())
        except asyncio.TimeoutError:
            self._unread = False
            stalled = f"the upload sent less than {STRIDE // 1000} kB in {STALL_SECONDS} seconds"
            raise HTTPException(408, stalled, {"Connection": "close"}) from None
        self._unread, strides = message.get("more_body", False), self._bytes // STRIDE
        self._bytes += len(message.get("body", b""))
        if self._bytes // STRIDE > strides:
            self._deadline = time.monotonic() + STALL_SECONDS
        self.check_room(self._bytes)
        self._held[self] = self._bytes
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            headers.update(_REPLY_HEADERS | ({"Connection": "close"} if self._unread else {}))
            if self in self._held:
                self._held[self] += int(headers.get("content-length", 0))
        elif not message.get("more_body"):
            self._held.pop(self, None)  # already, or the same client's next request could find no room
            if self._unread:
                # Many clients read only once they have sent everything, and would see a broken pipe, not the refusal.
                await self._send({**message, "more_body": True})
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._drop_the_rest(), LINGER_SECONDS)
                message = {"type": "http.response.body"}
        await self._send(message)

    async def _drop_the_rest(self) -> None:
        while (await self._receive()).get("more_body"):
            pass


def _host_name(host: str) -> str:
    """Without its port, and an IPv6 address without its brackets."""
    return (host[1:].partition("]") if host.startswith("[") else host.partition(":"))[0].lower()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
