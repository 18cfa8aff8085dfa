"""Builds the extension modules with ninja. They link to neither libtorch nor Python, so one build serves any PyTorch."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ninja
import pybind11

SOURCES = Path(__file__).resolve().parent

# In the order of linking. The linker keeps the first copy of an inline function, which is then one that all can run.
INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
}


class BuildError(Exception):
    """The message is the compiler's output."""


class Step(NamedTuple):
    """`command` is run with the inputs and `-o output`, in the build folder."""

    output: str
    inputs: Sequence[Path | str]
    command: Sequence[str]


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def includes() -> list[str]:
    return [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]


def cpu_steps(sanitize: bool = False) -> list[Step]:
    """With `sanitize`, AddressSanitizer watches the baseline kernels: it cannot see the masked loads of the others."""
    wide = platform.machine() == "x86_64" and not sanitize
    mac = sys.platform == "darwin"  # where OpenMP's runtime is the one that PyTorch has loaded
    common = [*compiler(), *(["-Xpreprocessor"] if mac else []), "-fopenmp", *(["-fsanitize=address"] * sanitize)]
    build = [*common, "-c", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall"]
    kernels = [*build, "-O1" if sanitize else "-O2", "-ffp-contract=fast", "-fno-math-errno"]
    plumbing = [*build, "-O0" if sanitize else "-O2", *includes(), *(["-DFASTFILL_AVX"] * wide)]
    objects = [Step(f"{name}.o", [SOURCES / f"cpu/{name}.cpp"], plumbing) for name in ("module", "memory")]
    objects += [
        Step(f"{name}.o", [SOURCES / "cpu/kernels.cpp"], [*kernels, f"-DISA={name}", *flags])
        for name, flags in INSTRUCTION_SETS.items()
        if wide or not flags
    ]
    link = [*common, "-shared", *(["-undefined", "dynamic_lookup"] if mac else [])]
    return [*objects, Step("_cpu.so", [step.output for step in objects], link)]


def run(steps: Sequence[Step], folder: Path) -> Path:
    """Bring every step up to date, and return the last one's output. Nothing is locked, so any run can be cut short."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "build.ninja").open("w", encoding="utf-8") as file:
        writer = ninja.Writer(file)
        writer.rule("object", "$run $in -o $out -MD -MF $out.d", depfile="$out.d")
        writer.rule("link", "$run $in -o $out")
        for output, inputs, command in steps:
            rule = "object" if output.endswith(".o") else "link"
            writer.build(output, rule, list(map(str, inputs)), variables={"run": ninja.escape(shlex.join(command))})
    program = Path(ninja.BIN_DIR, "ninja")
    result = subprocess.run([program, "--quiet", "-C", folder], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError(result.stdout + result.stderr)
    print(result.stdout, end="")
    return folder / steps[-1].output
