"""What the compilers make of the kernels, for GPUs that need not be there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fastfill.ops import extensions

# Bytes of shared memory that one block may have. sm_86 and sm_89, with 99 KB, run the same code as sm_80.
SHARED = {80: 99 << 10, 87: 163 << 10, 90: 227 << 10}


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    everything = ["--all"] if os.environ.get("FASTFILL_COMPILE_ALL") else []
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), *everything, *map(str, SHARED)]
    return [json.loads(line) for line in subprocess.check_output(command, env=environment, text=True).splitlines()]


@pytest.mark.parametrize("arch", SHARED)
def test_triton_kernels_fit_the_chip_and_use_tensor_cores(compiled, arch):
    kernels = [kernel for kernel in compiled if kernel["arch"] == arch]
    assert {k["kernel"] for k in kernels} == {"convolve", "gradient", "epilogue_grad", "pixel_dot", "demodulation"}
    for kernel in kernels:
        assert kernel["spilled"] == 0 and kernel["shared"] <= SHARED[arch], kernel
        if kernel["kernel"] in ("convolve", "gradient"):
            assert ("wgmma" if arch == 90 else "mma.sync") in kernel["instructions"], kernel
            # Loads of 16 bytes run ahead of the products, at least in half precision.
            assert "cp.async.cg" in kernel["instructions"] or "16" not in kernel["variant"].split()[0], kernel


def test_cuda_kernels_keep_everything_in_registers(build, tmp_path, capsys):
    build.run([step for step in build.cuda_steps(list(SHARED)) if step.output == "kernels.o"], tmp_path)
    usage = re.findall(r"for 'sm_(\d+)'\n.*\n\s*(\d+) bytes stack frame, (\d+) bytes spill", capsys.readouterr().out)
    assert {int(arch) for arch, _, _ in usage} == set(SHARED)
    assert {(stack, spilled) for _, stack, spilled in usage} == {("0", "0")}


def test_a_failed_build_is_one_line(build, tmp_path, monkeypatch):
    (tmp_path / "bad.cpp").write_text('#error "unsupported GNU version"\n')
    with pytest.raises(build.BuildError) as failure:
        build.run([build.Step("bad.o", [tmp_path / "bad.cpp"], [*build.compiler(), "-c", "-Werror"])], tmp_path)
    monkeypatch.setattr(extensions, "__file__", str(tmp_path / "ops/extensions.py"))
    assert extensions.why_missing("_cuda", ModuleNotFoundError()) == "they were not built"
    (tmp_path / "_cuda.log").write_text(str(failure.value))
    (line,) = extensions.why_missing("_cuda", ModuleNotFoundError()).splitlines()
    assert "unsupported GNU version" in line and line.endswith("_cuda.log")
