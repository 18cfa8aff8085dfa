"""These tests run on a GPU if there is one. If not, Triton interprets and the CUDA launches are loops on the host."""

import importlib.util
import os
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fastfill.ops import backend
from fastfill.ops.gpu import card as cards
from fastfill.ops.gpu import choice

REAL = torch.cuda.is_available()
if not REAL:
    assert "triton" not in sys.modules, "Triton was imported before it could be told to interpret"
    os.environ["TRITON_INTERPRET"] = "1"


class HostCard(cards.Card):
    """Stands in for a GPU. All work takes the same time on it, so candidates keep their order."""

    def __init__(self, capability):
        with mock.patch.multiple(
            torch.cuda, get_device_name=lambda _: "host", get_device_capability=lambda _: capability
        ):
            super().__init__(torch.device("cpu"))

    def current(self):
        return nullcontext()

    def capturing(self):
        return False

    def wait(self):
        pass

    def milliseconds(self, work):
        return 1.0


@pytest.fixture(scope="session")
def build():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "csrc/compile.py")))


@pytest.fixture(scope="session")
def host_module(build, tmp_path_factory):
    spec = importlib.util.spec_from_file_location(
        "host._cuda", build.run(build.cuda_steps(()), tmp_path_factory.mktemp("host"))
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def new_card(tmp_path, monkeypatch):
    """Return a function that starts what a new process sees of the card: its findings on disk, at first empty."""
    monkeypatch.setenv("FASTFILL_CACHE", str(tmp_path))

    def start(capability=(8, 0)):
        card = cards.Card(torch.device("cuda", torch.cuda.current_device())) if REAL else HostCard(capability)
        monkeypatch.setattr(cards, "card_for", lambda device: card)
        monkeypatch.setattr(choice, "_reported", set())
        return card

    return start


@pytest.fixture
def card(new_card):
    return new_card()


@pytest.fixture
def where(card, request, monkeypatch):
    """Yield the device whose tensors the GPU kernels serve."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if REAL:
        yield "cuda"
        return
    monkeypatch.setitem(sys.modules, "fastfill._cuda", request.getfixturevalue("host_module"))
    monkeypatch.setattr(backend, "GPU", "cpu")
    torch.use_deterministic_algorithms(True)  # fills new tensors with NaN, which shows anything left unwritten
    yield "cpu"
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def force(monkeypatch):
    """force(*names): run these kernels where they apply, and otherwise our own, with no check and no fallback."""

    def pick(*names):
        def call(self, *args):
            listed = self.shortlist(args)
            allowed = listed if listed == ["cuDNN"] else self.kernels
            with torch.autocast(args[0].device.type, enabled=False):
                return self.kernels[next((name for name in names if name in allowed), listed[0])](*args)

        monkeypatch.setattr(choice.Choice, "__call__", call)

    return pick
