import os
import sys

# Before PyTorch loads: threads that spin would starve the other test processes.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

from fastfill.cli import main

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on each instruction set of this processor, and on a GPU if there is one."""
    if "device" in metafunc.fixturenames:
        from fastfill import _cpu  # without the extension these tests fail; they do not skip

        metafunc.parametrize("device", _cpu.instruction_sets() + ["cuda"] * torch.cuda.is_available(), indirect=True)


class Said(str):
    """What a command printed on stderr. `out` is its stdout."""

    out = ""


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command line, and any further arguments as they are, in this process, and checks its exit status."""

    def run(line, *arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["fastfill", *line.split(), *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        said = Said(printed.err)
        said.out = printed.out
        return said

    return run


@pytest.fixture
def device(request, monkeypatch):
    from fastfill import _cpu

    if request.param == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield "cuda"
        return
    before = _cpu.active()
    _cpu.select(request.param)
    yield "cpu"
    _cpu.select(before)


@pytest.fixture
def file(tmp_path):
    """Writes bytes to a file, and returns its path."""

    def write(data):
        (tmp_path / "file").write_bytes(data)
        return tmp_path / "file"

    return write
