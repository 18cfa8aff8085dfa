"""Test and time the GPU kernels on this machine's card, within eight minutes.

    python bench/gpu.py -o runs/gpu

Writes results.json, results.md and each step's log. First the tests run, while other processes fill the compilers'
caches; then the benchmarks run alone. A step that runs out of time is stopped, and what it finished is reported.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fastfill.io.files import atomic
from fastfill.ops.gpu.card import Findings
from fastfill.ops.status import status

ROOT = Path(__file__).resolve().parents[1]
CASES = [ROOT / "bench/gpu_cases.py", "--noconftest"]
TESTS_END, BENCHMARKS_END, GRACE = 270, 450, 10  # seconds from the start
UNITS = {"flops": (1e12, "TFLOP/s"), "bytes": (1e9, "GB/s")}


def run_together(steps: dict[str, list[Any]], folder: Path, scratch: Path, end: float) -> dict[str, dict[str, Any]]:
    """Run pytest once for each step, each with an empty cache of findings, until `end` on the monotonic clock."""
    running = {}
    for name, arguments in steps.items():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
        environment = {**os.environ, "FASTFILL_CACHE": str(scratch / name), "FASTFILL_BACKEND": "auto"}
        with (folder / f"{name}.log").open("w") as log:
            # Away from the checkout, whose fastfill folder would hide the installed one.
            running[name] = subprocess.Popen(command, cwd=scratch, env=environment, stdout=log, stderr=log)
    try:
        late = [name for name, process in running.items() if not finishes(process, end)]
        for name in late:
            running[name].send_signal(signal.SIGINT)  # pytest then reports what it has
        for name in late:
            finishes(running[name], end + GRACE)
    finally:
        for process in running.values():
            process.kill()
    outcomes = {}
    for name, process in running.items():
        lines = (folder / f"{name}.log").read_text(errors="replace").splitlines() or [""]
        dropped = {k: v for path in (scratch / name).glob("*") for k, v in Findings(path).dropped.items()}
        summary = "out of time; " * (name in late) + lines[-1]
        outcomes[name] = {"passed": process.wait() == 0 and not dropped, "summary": summary, "dropped": dropped}
    return outcomes


def finishes(process: subprocess.Popen[bytes], end: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(max(end - time.monotonic(), 0))
    return process.returncode is not None


def read_rows(path: Path) -> list[dict[str, Any]]:
    rows = []
    with suppress(OSError, ValueError):  # the step's own outcome tells of that
        for each in json.loads(path.read_text())["benchmarks"]:
            row = each["extra_info"]
            if row:  # empty if it was stopped midway
                rows.append(row | {f"{s}_ms": 1e3 * each["stats"][s] / row["calls"] for s in ("median", "min", "max")})
    return rows


def rate(row: dict[str, Any]) -> tuple[str, float]:
    bound = "flops" if "flops" in row else "bytes"
    return bound, 1e3 * row[bound] / row["median_ms"] / UNITS[bound][0]


def markdown(results: dict[str, Any]) -> str:
    ceilings = dict(rate(row) for row in results["rows"] if "ceiling" in row)
    lines = [
        f"# fastfill on {results['card']}",
        "",
        f"PyTorch {results['torch']}; {results['seconds']:.0f} s in all.",
        "",
    ]
    for name, step in results["steps"].items():
        lines += [f"- {name}: {step['summary']}", *(f"  - dropped {k}: {v}" for k, v in step["dropped"].items())]
    lines += [f"- measured ceiling: {value:.0f} {UNITS[bound][1]}" for bound, value in ceilings.items()]
    lines += [
        "",
        "| Work | Passes | Runner | ms (range) | Rate | Of ceiling | Peak MB | Time over fastfill's |",
        "|---" * 8 + "|",
    ]
    groups: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for row in results["rows"]:
        if "case" in row:
            groups[row["case"], row["passes"]][row["runner"]] = row
    for work, runners in groups.items():
        for runner, row in runners.items():
            bound, value = rate(row)
            cells = [
                *work,
                runner.replace("compile", "`torch.compile`"),
                f"{row['median_ms']:.3f} ({row['min_ms']:.3f} to {row['max_ms']:.3f})",
                f"{value:.1f} {UNITS[bound][1]}",
                f"{value / ceilings[bound]:.0%}" if bound in ceilings else "",
                f"{row['peak'] / 1e6:.0f}",
                f"{row['median_ms'] / runners['fastfill']['median_ms']:.2f}" if "fastfill" in runners else "",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--out", type=Path, default=Path("runs/gpu"), help="the folder to write")
    parser.add_argument("--rehearse", action="store_true", help="check this script on the CPU, with tiny sizes")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("there is no GPU; `fastfill doctor` says why")
    if importlib.util.find_spec("pytest_benchmark") is None:
        parser.error("this needs: pip install pytest pytest-benchmark")
    os.environ["FASTFILL_REHEARSAL"] = "1" * options.rehearse
    if paths := os.environ.get("PYTHONPATH"):  # the steps run in another folder
        os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in paths.split(os.pathsep))
    options.out.mkdir(parents=True, exist_ok=True)

    kernels = ROOT / "tests/kernels"
    tests = {"kernel-tests": [kernels, "--confcutdir", kernels, "--ignore", kernels / "test_machine_code.py"]}
    skipped = {}
    if all(map(importlib.util.find_spec, ("hypothesis", "scipy"))):
        tests["op-tests"] = [ROOT / "tests/ops", "-k", "cuda"]
    else:
        skipped["op-tests"] = {"passed": True, "summary": "skipped: pip install hypothesis scipy", "dropped": {}}
    warmups = {
        "warm-up": [*CASES, "--benchmark-disable", "-k", "fastfill or (compile and test_op)"],
        "generator-warm-up": [*CASES, "--benchmark-disable", "-k", "compile and test_generator"],
    }
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        first = {} if options.rehearse else run_together(tests | warmups, options.out, scratch, start + TESTS_END)
        timing = {"benchmarks": [*CASES, "--benchmark-quiet", "--benchmark-json", scratch / "times.json"]}
        steps = {name: first[name] for name in tests if name in first} | skipped
        steps |= run_together(timing, options.out, scratch, start + BENCHMARKS_END)
        rows = read_rows(scratch / "times.json")
        rankings = {k: v for path in scratch.glob("benchmarks/*") for k, v in Findings(path).rankings.items()}
    results = {
        "card": "the CPU, as a rehearsal" if options.rehearse else torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "kernels": status(),
        "seconds": time.monotonic() - start,
        "steps": steps,
        "rows": rows,
        "rankings": rankings,
    }
    for name, text in {"results.json": json.dumps(results, indent=1), "results.md": markdown(results)}.items():
        with atomic(options.out / name) as path:
            path.write_text(text, encoding="utf-8")
    print(markdown(results))
    return 0 if all(step["passed"] for step in steps.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
