"""The API's routes. Each checks what it can at once, and then waits for a worker."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from fastfill import __version__
from fastfill.deploy.server import handlers, schema
from fastfill.deploy.server.forms import MULTIPART, FormRoute
from fastfill.deploy.server.guard import Held
from fastfill.deploy.server.limits import Limits
from fastfill.deploy.server.uploads import Checks, checked_size
from fastfill.deploy.server.workers import Workers
from fastfill.inpaint.editor import Editor
from fastfill.io.categories import IDS, is_thing, name_of
from fastfill.io.images import FORMATS

FILLED = schema.image_reply(
    "The filled photo, upright and with its metadata.",
    FORMATS,
    {
        "X-Fill-Scale": "how many times the fill was upscaled; 1.00 at full resolution.",
        "Server-Timing": "the milliseconds of the fill alone.",
    },
)
PREVIEW = schema.image_reply("The preview.", ("JPEG", "PNG"), {"X-Photo-Size": "the upright photo's, as WxH."})


def api(editor: Editor, workers: Workers, limits: Limits, held: Held) -> APIRouter:
    router, checks = APIRouter(route_class=FormRoute), Checks()

    async def answer(request: Request, form: schema.PhotoForm, call: Callable[[], Response], layouts: bool) -> Response:
        pixels = await checks.run(form, lambda: checked_size(form, limits.megapixels))
        return await workers.run(request, call, pixels, layouts)

    @router.post("/fill", response_class=Response, responses=FILLED)
    async def fill(request: Request, form: Annotated[schema.FillForm, Form(media_type=MULTIPART)]) -> Response:
        """Fill the masked part of a photo. Every other pixel, the bit depth, alpha and metadata are kept."""
        return await answer(request, form, lambda: handlers.fill(editor, form), layouts=form.auto)

    @router.post("/fill/guided", response_class=Response, responses=FILLED)
    async def fill_guided(request: Request, form: Annotated[schema.GuidedForm, Form(media_type=MULTIPART)]) -> Response:
        """Fill under a guide that says what should appear in the hole."""
        return await answer(request, form, lambda: handlers.fill_guided(editor, form), layouts=False)

    @router.post("/fill/drawn", response_class=Response, responses=FILLED)
    async def fill_drawn(request: Request, form: Annotated[schema.DrawnForm, Form(media_type=MULTIPART)]) -> Response:
        """Fill what strokes and outlines cover, following any edges or classes among them. The page uses this."""
        marks = await checks.run(form, lambda: handlers.read_marks(form))
        painted = any(mark.tool == "class" for mark in marks)
        return await answer(request, form, lambda: handlers.fill_drawn(editor, form, marks), layouts=painted)

    @router.post(
        "/layout", response_model=schema.Layout, response_description="The layout.", responses=schema.POST_REPLIES
    )
    async def layout(request: Request, form: Annotated[schema.LayoutForm, Form(media_type=MULTIPART)]) -> Response:
        """Find a photo's things and stuff. The PNG and this reply, edited or not, are a guide and its labels."""
        return await answer(request, form, lambda: handlers.layout(editor, form), layouts=True)

    @router.post("/preview", response_class=Response, responses=PREVIEW)
    async def preview(request: Request, form: Annotated[schema.PhotoForm, Form(media_type=MULTIPART)]) -> Response:
        """A copy that any browser shows: upright, with the colour profile, and at most 2560 pixels a side."""
        return await answer(request, form, lambda: handlers.preview(form), layouts=False)

    @router.get("/classes", response_description="COCO's panoptic categories.")
    async def classes() -> list[schema.Category]:
        """The classes that layouts and guides may hold."""
        return [schema.Category(id=each, name=name_of(i), isthing=is_thing(i)) for i, each in enumerate(IDS, 1)]

    @router.get("/health", response_description="The server is ready.")
    async def health() -> schema.Health:
        """Answers at once, however long the queue. The server listens only after the model is warm."""
        guides = list(editor.model.runtime.config.guides)
        return schema.Health(status="ok", version=__version__, guides=guides, requests=len(held), limits=limits)

    return router
