"""Builds the extension modules with ninja. They link to neither libtorch nor Python, so a build serves any PyTorch."""

import os
import platform
import shlex
import shutil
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

ARCHITECTURES = (80, 86, 87, 89, 90)
PYPI_NVCC = "cuda-toolkit[nvcc,cudart,cccl]==13.0.*"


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
    # Checks as calls compile several times faster than inline ones.
    checked = ["-O1", "--param=asan-instrumentation-with-call-threshold=0", "-fno-sanitize-address-use-after-scope"]
    kernels = [*build, *(checked if sanitize else ["-O2"]), "-ffp-contract=fast", "-fno-math-errno"]
    plumbing = [*build, "-O0" if sanitize else "-O2", *includes(), *(["-DFASTFILL_AVX"] * wide)]
    objects = [Step(f"{name}.o", [SOURCES / f"cpu/{name}.cpp"], plumbing) for name in ("module", "memory")]
    objects += [
        Step(f"{name}.o", [SOURCES / "cpu/kernels.cpp"], [*kernels, f"-DISA={name}", *flags])
        for name, flags in INSTRUCTION_SETS.items()
        if wide or not flags
    ]
    link = [*common, "-shared", *(["-undefined", "dynamic_lookup"] if mac else [])]
    return [*objects, Step("_cpu.so", [step.output for step in objects], link)]


def cuda_wanted() -> bool:
    """Whether the CUDA kernels are worth their build, and perhaps a download: FASTFILL_CUDA=1 or 0 overrides this."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return False
    if setting := os.environ.get("FASTFILL_CUDA"):
        return setting != "0"
    drivers = map(Path, ("/proc/driver/nvidia", "/dev/nvidiactl", "/etc/nv_tegra_release"))
    return bool(system_nvcc() or shutil.which("nvidia-smi") or any(path.exists() for path in drivers))


def system_nvcc() -> str | None:
    """The one on PATH, or in the toolkit's usual folder, which its installers and JetPack leave off PATH."""
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def nvcc() -> list[str]:
    host = ["-ccbin", compiler()[-1]] if len(compiler()) == 1 else []
    if program := system_nvcc():
        return [program, *host]
    for toolkit in (Path(folder, "nvidia/cu13").resolve() for folder in sys.path):
        if (toolkit / "bin/nvcc").exists():
            return [str(toolkit / "bin/nvcc"), f"-L{toolkit / 'lib'}", *host]
    raise BuildError(f"nvcc was not found; put it on PATH, or pip install '{PYPI_NVCC}'")


def cuda_steps(architectures: Sequence[int] = ARCHITECTURES) -> list[Step]:
    """Machine code for each architecture, all from one PTX that is kept for newer ones.

    With no architectures, the module takes CPU tensors and runs each launch's threads in a loop, for the tests.
    """
    level = "-O2" if architectures else "-O0"
    plumbing = [*compiler(), "-c", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall", level, *includes()]
    kernels = [*nvcc(), "-c", "-std=c++17", "-Xcompiler", "-fPIC,-fvisibility=hidden", level]
    if architectures:
        code = ",".join(f"sm_{number}" for number in architectures)
        kernels += ["-gencode", f"arch=compute_80,code=[{code},compute_80]", "--threads", "0", "--resource-usage"]
    else:
        kernels += ["-x", "c++"]
    # The runtime is linked in and hidden, so that it cannot clash with PyTorch's, whatever that one's version.
    link = [*nvcc(), "-shared", "-cudart", "static", "-Xlinker", "--exclude-libs,ALL"]
    return [
        Step("module.o", [SOURCES / "cuda/module.cpp"], plumbing),
        Step("kernels.o", [SOURCES / "cuda/kernels.cu"], kernels),
        Step("_cuda.so", ["module.o", "kernels.o"], link),
    ]


def run(steps: Sequence[Step], folder: Path) -> Path:
    """Bring every step up to date, and return the last one's output. Nothing is locked, so any run can be cut short."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "build.ninja").open("w", encoding="utf-8") as file:
        writer = ninja.Writer(file)  # type: ignore[arg-type]
        writer.rule("object", "$run $in -o $out -MD -MF $out.d", depfile="$out.d")
        writer.rule("link", "$run $in -o $out")
        for output, inputs, command in steps:
            rule = "object" if output.endswith(".o") else "link"
            writer.build([output], rule, list(map(str, inputs)), variables={"run": ninja.escape(shlex.join(command))})
    program = Path(ninja.BIN_DIR, "ninja")
    result = subprocess.run([program, "--quiet", "-C", folder], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError(result.stdout + result.stderr)
    print(result.stdout, end="")
    return folder / steps[-1].output
