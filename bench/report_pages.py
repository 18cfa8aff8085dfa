"""The report's log as JSON, Markdown and a chart."""

import importlib.metadata
import json
import os
import platform
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from report_log import Row, read

from fastfill import __version__
from fastfill.io.files import atomic

PACKAGES = ("torch", "onnxruntime", "openvino", "numpy", "pillow", "opencv-python-headless", "transformers")
RUNNERS = ("fastfill", "eager", "eager NCHW", "torch.compile", "ONNX Runtime", "OpenVINO", "bare oneDNN")
COMPARED = {"generators": "Generators", "ops": "Ops", "avx2": "Held to AVX2"}
TITLES = COMPARED | {
    "usage": "Whole jobs",
    "folder": "A folder of photos",
    "memory": "Generators' memory",
    "train": "A training step",
    "loaders": "Loaders",
    "paste": "Pasting",
    "edits": "Edits",
    "latency": "The server's latency",
}
METHOD = """Everything is fp32 on the CPU. The runners of a row take turns, and a time is the best of its rounds. Peers
run in the same process and must give the reference's result. A ratio is the fastest peer's time over fastfill's; its
range is that of single rounds. Eager is the reference backend, channels-last; bare oneDNN is the convolution alone.
Each peer is handed its input in its own memory layout, whatever fastfill's is."""
CEILINGS = """Shapes are batch, channels (in and out), height and width. The ceiling is the longer of two times,
measured in the same rounds: a copy of the op's inputs and outputs, or its matrix products at the rate of a large
`torch.mm`. The products are counted after Winograd's saving, and without its transforms."""
HELD = """PyTorch is held by `ATEN_CPU_CAPABILITY`, `ONEDNN_MAX_CPU_ISA` and `MKL_ENABLE_INSTRUCTIONS`. OpenVINO obeys
the second in its convolutions, matrix products and pointwise kernels. Its reductions, resizing and fully connected
layers may still use AVX-512, which favours it."""
JOBS = """Large is ten times the pixels (fill, edit) or the count (paste, evaluate). Python and HTTP have their models
loaded, and the command line starts cold. Edit is `remove`, and over HTTP `auto`. Paste and evaluate have no HTTP
route. Memory is the peak of the largest process."""


def machine() -> Row:
    versions = {"fastfill": __version__, "Python": platform.python_version()}
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": names[0] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def table(header: list[str], lines: Iterable[list[object]]) -> str:
    rows = [f"| {' | '.join(map(str, line))} |" for line in (header, *lines)]
    return "\n".join([rows[0], "|---" * len(header) + "|", *rows[1:]])


def compared(rows: list[Row]) -> Iterator[str]:
    runners = [name for name in RUNNERS if any(name in row["seconds"] for row in rows)]
    bounded = any("bound" in row for row in rows)

    def line(row: Row) -> list[object]:
        times = [figure(1e3 * min(row["seconds"][name])) if name in row["seconds"] else "" for name in runners]
        ratio = "**{:.2f}** ({:.2f} to {:.2f})".format(row["ratio"], *row["ratio_range"])
        ceiling = f"{row['share_of_ceiling']:.0%} of {row['bound']}" if "bound" in row else ""
        return [row["name"], *times, ratio, f"{row['over_eager']:.2f}", *[ceiling] * bounded]

    setups = sorted({f"{row['kernels']} kernels on {row['threads']} threads" for row in rows})
    yield f"Times are in ms, with {' or '.join(setups)}." + f"\n{CEILINGS}" * bounded
    yield table(["Work", *runners, "Ratio", "Over eager", *["Ceiling"] * bounded], map(line, rows))
    ratios = [row["ratio"] for row in rows]
    yield f"The ratios' geometric mean is {statistics.geometric_mean(ratios):.2f}, and the least is {min(ratios):.2f}."
    if rates := [row["matmul_gflops"] for row in rows if "matmul_gflops" in row]:
        yield f"`torch.mm` ran at {min(rates):.0f} to {max(rates):.0f} GFLOP/s."
    gaps = defaultdict(list)
    for row in rows:
        for runner, reason in row["left_out"].items():
            gaps[runner, reason].append(row["name"])
    for (runner, reason), names in gaps.items():
        where = "every row" if len(names) == len(rows) else f"{len(names)} rows" if len(names) > 3 else "; ".join(names)
        yield f"{runner} is left out of {where}: {reason}."


def usage(rows: list[Row]) -> Iterator[str]:
    def line(row: Row) -> list[object]:
        small, large = (min(row["seconds"][size]) for size in ("small", "large"))
        peaks = [f"{row['peak_mb'][size]:.0f}" for size in ("small", "large")]
        times = figure(small), figure(large), f"{large / small:.1f}"
        return [row["name"], row["small_input"], *times, *peaks, len(row["seconds"]["small"])]

    yield JOBS
    header = ["Job", "Small input", "Small, s", "Large, s", "Ratio", "Small, MB", "Large, MB", "Rounds"]
    yield table(header, map(line, rows))
    for row in rows:
        if bare := row["seconds"].get("import torch"):
            more = min(row["seconds"]["small"]) - min(bare)
            yield f"`import torch` takes {min(bare):.2f} s, and `fastfill fill` on the example {more:.2f} s more."
        if "cold_start" in row:
            yield f"From starting `fastfill serve` to its first {row['name'].split(',')[0]}: {row['cold_start']:.1f} s."


def folder(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        ours, alone = row["command_seconds"], row["network_seconds"]
        columns = zip(row["photos"], row["passes"], ours, alone, row["peak_mb"], strict=True)
        lines = [[n, passes, figure(a), figure(b), f"{a / b:.2f}", f"{mb:.0f}"] for n, passes, a, b, mb in columns]
        yield f"Crops of {row['source']}, under strokes, boxes and spots. One run each."
        yield "The network alone runs the same passes, one after another, on every core."
        yield table(["Photos", "Passes", "`fastfill fill`, s", "The network alone, s", "Ratio", "Peak MB"], lines)
        added = (ours[1] - ours[0]) / (alone[1] - alone[0])
        yield f"For the photos that the second row adds, which leaves out start-up, the ratio is {added:.2f}."


def memory(rows: list[Row]) -> Iterator[str]:
    keys = "activations_mb", "eager_mb", "packed_weights_mb"
    yield "The growth of a fresh process's peak over two passes. Packed weights come on top of the activations."
    lines = [[row["name"], *(f"{row[key]:.0f}" for key in keys)] for row in rows]
    yield table(["Work", "Activations, MB", "Eager's", "Packed weights, MB"], lines)


def printed(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        yield f"`python {row['name']}`"
        # A script that prints rows with no header is shown as it is.
        yield row["text"] if "|---" in row["text"] else f"```\n{row['text']}\n```"


def markdown(report: Row) -> Iterator[str]:
    host, every = report["machine"], [row for rows in report["parts"].values() for row in rows]
    versions = ", ".join(f"{name} {version}" for name, version in host["versions"].items())
    commits = ", ".join(dict.fromkeys(row["commit"] for row in every if row["commit"] and "not_run" not in row))
    yield f"# fastfill on {host['cores']} cores of {host['cpu']}"
    yield f"{host['system']}, {host['memory_gb']} GB. {versions}." + f" Measured at {commits}." * bool(commits)
    yield METHOD
    if any(row["part"] in COMPARED and "ratio" in row for row in every):
        yield "![Each peer's time over fastfill's](report.png)"
    sections = {"usage": usage, "folder": folder, "memory": memory} | dict.fromkeys(COMPARED, compared)
    for part, rows in report["parts"].items():
        yield f"## {TITLES[part]}"
        if measured := [row for row in rows if "not_run" not in row]:
            if part == "avx2":
                yield HELD
            yield from sections.get(part, printed)(measured)
        if problem := report["problems"].get(part):
            yield f"This part's last run {problem}."
        elif not rows:
            yield "Not run."
        for reason in dict.fromkeys(row["not_run"] for row in rows if "not_run" in row):
            yield f"Not run ({reason}): {'; '.join(row['name'] for row in rows if row.get('not_run') == reason)}."


def write(out: Path, parts: list[str]) -> Row:
    rows = read(out).values()
    report = {
        "machine": machine(),
        "parts": {part: [row for row in rows if row["part"] == part] for part in parts},
        "problems": {row["name"]: row["problem"] for row in rows if row["part"] == "parts" and row["problem"]},
    }
    for name, text in {"report.json": json.dumps(report, indent=1), "report.md": "\n\n".join(markdown(report))}.items():
        with atomic(out / name) as path:
            path.write_text(text + "\n", encoding="utf-8")
    return report


def chart(out: Path, report: Row) -> None:
    """A line for each row, with a mark for each peer."""
    from matplotlib.figure import Figure

    panels = {title: [row for row in report["parts"][part] if "ratio" in row] for part, title in COMPARED.items()}
    panels = {title: rows for title, rows in panels.items() if rows}
    if not panels:
        return
    heights = [len(rows) + 1 for rows in panels.values()]
    page = Figure(figsize=(9, 1.4 + 0.19 * sum(heights) + 0.3 * len(panels)), layout="constrained")
    plots, marks = page.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0], {}
    for plot, (title, rows) in zip(plots, panels.items(), strict=True):
        for number, (runner, shape) in enumerate(zip(RUNNERS[1:], "osD^vP", strict=True)):
            times = [(row["seconds"], y) for y, row in enumerate(rows) if runner in row["seconds"]]
            if points := [(min(each[runner]) / min(each["fastfill"]), y) for each, y in times]:
                marks[runner] = plot.scatter(*zip(*points, strict=True), s=22, c=f"C{number}", marker=shape, zorder=2)
        plot.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=8)
        plot.set_ylim(len(rows) - 0.3, -0.7)
        plot.set_xscale("log", base=2)
        plot.xaxis.set_major_formatter("{x:g}x")
        plot.set_title(title, loc="left", fontsize=10)
        plot.axvline(1, color="black", linewidth=1)
        plot.grid(color="0.9")
    host, shown = report["machine"], ("fastfill", *PACKAGES[:3])
    versions = ", ".join(f"{name} {host['versions'][name]}" for name in shown if name in host["versions"])
    page.suptitle(f"{host['cores']} cores of {host['cpu']}, fp32\n{versions}", fontsize=10)
    plots[-1].set_xlabel("Each peer's time over fastfill's. Right of the line, fastfill is faster.")
    page.legend(marks.values(), marks, loc="outside lower center", ncols=len(marks), fontsize=8, frameon=False)
    with atomic(out / "report.png") as path:
        page.savefig(path, format="png", dpi=100)
