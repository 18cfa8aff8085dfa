"""The build itself: what a failure leaves, and the kernels under AddressSanitizer."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

UNDER_THE_SANITIZER = """
import importlib.util, sys
import pytest, torch, fastfill
spec = importlib.util.spec_from_file_location("fastfill._cpu", sys.argv[1])
fastfill._cpu = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(fastfill._cpu)
sys.exit(pytest.main(sys.argv[2:]))
"""


def test_a_failed_build_does_not_fail_the_install(tmp_path):
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("fastfill", "kernels"):
        (tmp_path / name).mkdir()
    environment = {**os.environ, "CXX": "no-such-compiler", "FASTFILL_CUDA": "0"}
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", "lib"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert [path.name for path in (tmp_path / "lib/fastfill").iterdir()] == ["_cpu.log"]
    assert "no-such-compiler" in (tmp_path / "lib/fastfill/_cpu.log").read_text()


def test_a_setuptools_that_cannot_read_the_project_is_refused():
    script = "import runpy, setuptools; setuptools.__version__ = '59.6.0'; runpy.run_path('setup.py')"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "got 59.6.0; first run: pip install -U pip" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer")
def test_the_ops_under_address_sanitizer(tmp_path):
    build = runpy.run_path(str(ROOT / "csrc/compile.py"))
    module = build["run"](build["cpu_steps"](sanitize=True), tmp_path)
    assert b"__asan_store16" in module.read_bytes() or b"__asan_storeN" in module.read_bytes()
    preload = [
        subprocess.check_output([*build["compiler"](), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    tests = ["tests/ops", "-qx", "-k", "not compiles and not notice and not scipy", "--capture=sys"]
    command = [sys.executable, "-c", UNDER_THE_SANITIZER, module, *tests]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[:4000]
