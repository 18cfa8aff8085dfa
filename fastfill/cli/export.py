"""fastfill export"""

import re
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Option

from fastfill.cli.console import reporting, say
from fastfill.cli.startup import loading
from fastfill.errors import InputError, require

SIDES = range(16, 4097)


class Precision(str, Enum):
    fp32 = "fp32"
    fp16 = "fp16"


def parse_size(option: str, text: str) -> tuple[int, int]:
    """Return (height, width) from "512" or "640x480"."""
    found = re.fullmatch(r"(\d{1,9})(?:[xX](\d{1,9}))?", text.strip())
    if found is None or not all(int(side) in SIDES for side in found.groups(found[1])):
        raise InputError(f"{option} takes a side or WIDTHxHEIGHT, from {SIDES[0]} to {SIDES[-1]}, got {text!r}")
    return int(found[2] or found[1]), int(found[1])


def export(
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The .onnx or .engine file to write.")],
    model: Annotated[
        str | None,
        Option(help="A model file, run folder or hub id; for an engine, also an .onnx export. [default: bundled]"),
    ] = None,
    precision: Annotated[Precision | None, Option(help="[default: fp32 for ONNX, fp16 for an engine]")] = None,
    size: Annotated[str | None, Option(metavar="WxH", help="Fix the size. [default: any]")] = None,
    batch: Annotated[int | None, Option(min=1, max=64, help="Fix the batch. [default: any]")] = None,
    profile: Annotated[
        list[str] | None,
        Option(
            metavar="WxH",
            help="Engine: take sizes up to this one, and tune for it. May be repeated. "
            "[default: up to 2.5 times the model's working size, tuned for 512]",
        ),
    ] = None,
    max_batch: Annotated[int, Option(min=1, max=64, help="Engine: take batches up to this.")] = 1,
    workspace: Annotated[
        int | None, Option(min=1, max=1 << 20, metavar="MIB", help="Engine: cap TensorRT's scratch memory.")
    ] = None,
    device: Annotated[str | None, Option(help="Engine: the GPU to build for, as cuda:N.")] = None,
) -> None:
    """Write a model as an ONNX file or a TensorRT engine, once its results have matched PyTorch's."""
    fixed = None if size is None else parse_size("--size", size)
    profiles = tuple(parse_size("--profile", text) for text in profile or ())

    require("onnx", "onnx")
    with loading():
        from fastfill.deploy.export import export_model
        from fastfill.runtime.tensorrt.builder import BuildOptions

    half = None if precision is None else precision is Precision.fp16
    build = BuildOptions(profiles, max_batch, workspace)
    with reporting() as progress:
        report = export_model(
            out, model, half=half, size=fixed, batch=batch, build=build, device=device, progress=progress
        )
    if report.onnx_error is not None:
        say(f"the ONNX graph is within {report.onnx_error:.1f}/255 of PyTorch")
    if report.build_seconds is not None:
        check = "has not been run: that needs an RTX GPU of compute capability 8.0 or later"
        if report.engine_error is not None:
            reference = "its ONNX file" if report.onnx_error is None else "PyTorch"
            check = f"is within {report.engine_error:.1f}/255 of {reference}"
        say(f"the engine, built in {report.build_seconds:.0f} s, {check}")
    say(f"wrote {out} ({'fp16' if report.half else 'fp32'}, {out.expanduser().stat().st_size / 1e6:.1f} MB)")
