"""What requests and replies hold. The OpenAPI schema, and so the API page, is made from these."""

from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field

from fastfill.deploy.server.limits import Limits

Point = Annotated[list[Annotated[float, Field(ge=-1e6, le=1e6)]], Field(min_length=2, max_length=2)]
Line = Annotated[list[Point], Field(min_length=1, fail_fast=True)]


class PhotoForm(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt field would otherwise give a wrong fill without a word

    image: UploadFile = Field(description="The photo: JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP or GIF.")


class ResultForm(PhotoForm):
    seed: int = Field(0, description="Another seed gives another fill.")
    format: Literal["jpg", "jpeg", "png", "webp", "heic", "heif", "avif", "tif", "tiff"] | None = Field(
        None, description="Of the result. By default the photo's own."
    )
    quality: int | None = Field(
        None, ge=1, le=100, description="1 to 100, for JPEG, WebP, HEIC and AVIF. By default the photo's."
    )


class MaskForm(ResultForm):
    mask: UploadFile = Field(description="White is the hole. It has the size of the upright photo.")
    invert_mask: bool = Field(False, description="Black, or clear, is the hole.")
    grow: int = Field(0, ge=0, le=100_000, description="Widens the hole by this many pixels.")


class FillForm(MaskForm):
    auto: bool = Field(False, description="Predict the layout behind the hole, and fill under it.")


class GuidedForm(MaskForm):
    guide: UploadFile = Field(description="A COCO panoptic PNG, a class map or a sketch, of the photo's size.")
    guide_kind: Literal["panoptic", "semantic", "edge"] | None = Field(
        None, description="Needed only where the guide leaves doubt."
    )
    labels: UploadFile | str | None = Field(
        None,
        description="JSON, as a file or text, that names the guide's values: COCO panoptic JSON, a reply of /layout, "
        'or a legend such as {"1": "sky", "#ff0000": "car"}.',
    )


class DrawnForm(ResultForm):
    marks: UploadFile | str = Field(
        description="A JSON list, as a file or text, of marks in the upright photo's pixels, such as "
        '{"tool": "hole", "lines": [[[10, 20], [80, 20]]], "width": 15}. Tools are hole, erase, edge, and class with '
        'a "category". With "closed": true the lines are outlines, and are filled.'
    )


class LayoutForm(PhotoForm):
    mask: UploadFile | None = Field(None, description="White is a hole, whose layout is predicted from around it.")


class Mark(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tool: Literal["hole", "erase", "edge", "class"]
    lines: list[Line] = Field(min_length=1, fail_fast=True)
    width: float = Field(1, gt=0, le=30_000)
    closed: bool = False
    category: int | str | None = None


class Category(BaseModel):
    id: int = Field(description="The COCO panoptic category id.")
    name: str
    isthing: bool


class Segment(BaseModel):
    id: int = Field(description="Its value in the PNG: R + 256 G + 65536 B.")
    category_id: int
    name: str
    isthing: bool
    score: float
    area: int
    bbox: list[int] = Field(description="x, y, width and height.")
    polygons: list[list[Point]] = Field(description="Its outlines and those of its gaps, for an even-odd fill.")


class Layout(BaseModel):
    width: int
    height: int
    png: str = Field(description="The COCO panoptic PNG, in base64. 0 is void.")
    segments_info: list[Segment] = Field(description="Things and then stuff, each from the largest.")
    margin: int = Field(description="By how many pixels to grow a segment in order to remove it.")


class Health(BaseModel):
    status: Literal["ok"]
    version: str
    guides: list[str] = Field(description="The kinds of guide that the model was trained for.")
    requests: int = Field(description="How many are uploading, waiting, running or being answered.")
    limits: Limits


class Refusal(BaseModel):
    detail: str = Field(description="The cause, in one line.")


REFUSALS = {
    400: "The form cannot be parsed, or was cut short.",
    403: "The request came from another site's page, or under a host name that is not allowed.",
    408: "The upload is too slow.",
    413: "Too many bytes or pixels.",
    415: "The body is not multipart/form-data.",
    422: "A field is missing, unknown or wrong, or a file is damaged or does not fit the photo.",
    501: "The request needs the segmenter, which cannot be opened.",
    503: "The queue for this size is full, or there is no room for the upload. Try again after Retry-After seconds.",
}
POST_REPLIES: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal, "description": text} for status, text in REFUSALS.items()
}


def media_type(format: str) -> str:
    """Return the media type of a file that `encode` wrote. Its HEIF holds HEVC, which makes it a HEIC."""
    return "image/heic" if format == "HEIF" else f"image/{format.lower()}"


def image_reply(description: str, kinds: tuple[str, ...], headers: dict[str, str]) -> dict[int | str, dict[str, Any]]:
    reply = {
        "description": " ".join([description, *(f"{name}: {text}" for name, text in headers.items())]),
        "content": {media_type(kind): {"schema": {"type": "string", "format": "binary"}} for kind in kinds},
        "headers": {name: {"description": text, "schema": {"type": "string"}} for name, text in headers.items()},
    }
    return {200: reply, **POST_REPLIES}


def first_fault(errors: Any) -> str:
    """Describe the first of Pydantic's validation errors in one line."""
    error = errors[0]
    place = ".".join(str(part) for part in error["loc"] if part != "body" and "[" not in str(part))
    if "Expected UploadFile" in error["msg"]:
        return f"{place}: upload the file itself (in curl, -F {place}=@FILE); the server opens no path or URL"
    return f"{place}: {error['msg']}" if place else error["msg"]
