"""fastfill latency"""

import json
from typing import Annotated

import typer

from fastfill.cli.console import show
from fastfill.cli.export import parse_size
from fastfill.cli.options import Device


def latency(
    model: Annotated[str | None, typer.Option(help="Anything that `fill` takes. [default: bundled]")] = None,
    device: Device = None,
    size: Annotated[str, typer.Option(metavar="WxH", help="Of the network's input, and of the photo.")] = "512",
    runs: Annotated[int, typer.Option(min=1, help="Timed calls of each kind, after warming up.")] = 100,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time a model: its network alone, and a whole fill of a photo with a hole of 12%."""
    shape = parse_size("--size", size)

    from fastfill.deploy.latency import measure

    found = measure(model, device, shape, runs)
    if as_json:
        return show(json.dumps(found, indent=2))
    network, fill = found["network"], found["fill"]
    rows = {
        f"network, {network['batch']} of {network['size']}": network,
        f"fill, {fill['size']} (network at {', '.join(fill['passes'])})": fill,
    }
    width = max(map(len, rows))
    show(f"{found['runtime']}, {found['threads']} CPU threads; loaded in {found['load_ms']:.0f} ms")
    show(f"{f'ms, {runs} runs':<{width}} {'p50':>9} {'p99':>9} {'first':>9}")
    for name, times in rows.items():
        show(f"{name:<{width}} {times['p50_ms']:9.1f} {times['p99_ms']:9.1f} {times['first_ms']:9.1f}")
