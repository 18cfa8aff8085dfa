"""Reading a request's body as one whole form."""

from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from fastapi.routing import APIRoute
from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from fastfill.errors import InputError

MULTIPART = "multipart/form-data"
MOST_PARTS = 12  # files, and as many text fields; each may keep a megabyte in memory
CUT_SHORT = "the body was cut short"


class FormRoute(APIRoute):
    """A route that refuses what FastAPI would pass over in silence."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def checked(request: Request) -> Response:
            if not request.headers.get("content-type", "").lower().startswith(MULTIPART):
                raise HTTPException(415, f"send the fields as {MULTIPART}, as curl does with -F")
            if name := next(iter(request.query_params), None):
                raise InputError(f"{name}: give options as fields of the form, not in the URL")
            request = _FormRequest(request.scope, request.receive)
            async with request.form(max_files=MOST_PARTS, max_fields=MOST_PARTS) as form:
                if repeated := [name for name in form if len(form.getlist(name)) > 1]:
                    raise InputError(f"{repeated[0]}: given more than once; a request holds one photo")
                return await handler(request)

        return checked if "POST" in (self.methods or ()) else handler


class _FormRequest(Request):
    """The parser drops an unfinished last field without a word, so this looks for the form's closing boundary."""

    async def stream(self) -> AsyncGenerator[bytes, None]:
        boundary = parse_options_header(self.headers["content-type"])[1].get(b"boundary", b"")
        closing, tail, closed = b"\r\n--%b--" % boundary, b"\r\n", False
        try:
            async for chunk in super().stream():
                tail = tail[-len(closing) :] + chunk
                closed = closed or closing in tail
                yield chunk
        except ClientDisconnect:
            raise HTTPException(400, CUT_SHORT) from None
        if not closed:
            raise HTTPException(400, f"{CUT_SHORT}: the form has no closing boundary")
