"""Finding TensorRT, and the label that says what an engine is and where it runs."""

import functools
import importlib
import importlib.util
import re
from collections import deque
from dataclasses import astuple, dataclass
from types import ModuleType
from typing import Any

import torch

from fastfill.errors import InputError, install_line
from fastfill.inpaint.exported import FORMAT_VERSION

ANY_RTX = "any RTX GPU"
_RTX_MODULES = ("tensorrt_rtx", "tensorrt_rtx_bindings")
_LABEL = re.compile(rb"fastfill (\d+);(\d+);(\d+);(\d+);([ -:<-~]{1,48});([ -:<-~]{1,64});")


@dataclass(frozen=True)
class Label:
    """It is the engine's name, which holds 128 characters, so the file is a plain plan that any program loads."""

    size: int
    multiple: int
    guides: int
    """A bit for each of `GUIDE_KINDS`."""
    library: str
    gpu: str
    format: int = FORMAT_VERSION

    def __str__(self) -> str:
        return f"fastfill {self.format};{';'.join(map(str, astuple(self)[:-1]))};"

    @classmethod
    def find(cls, data: bytes) -> "Label | None":
        """In an engine's name or its file, where it can be read even if this TensorRT cannot load the engine."""
        found = _LABEL.search(data)
        if found is None:
            return None
        version, size, multiple, guides = map(int, found.groups()[:4])
        return cls(size, multiple, guides, found[5].decode(), found[6].decode(), version)


class TensorRT:
    """The installed library, with the one logger that a process may give it."""

    def __init__(self, api: ModuleType) -> None:
        self.api, self.rtx = api, api.__name__ in _RTX_MODULES
        self.name = f"TensorRT{'-RTX' * self.rtx} {api.__version__}"
        errors = self._errors = deque[str](maxlen=16)

        class Logger(api.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(api.ILogger.Severity.ERROR):
                    errors.append(" ".join(message.split()))

        self.logger = Logger()

    def cause(self) -> str:
        """The first error since the last call."""
        first = self._errors[0] if self._errors else "it gave no reason"
        self._errors.clear()
        return first


@functools.cache
def find_tensorrt() -> TensorRT:
    """Where both are installed, TensorRT-RTX is used only without a GPU, since it alone can build there."""
    names = ("tensorrt", *_RTX_MODULES) if torch.cuda.is_available() else (*_RTX_MODULES, "tensorrt")
    name = next(filter(importlib.util.find_spec, names), None)
    if name is None:
        raise InputError(
            f"TensorRT is not installed; run: {install_line('tensorrt')}; or for TensorRT-RTX: {install_line('rtx')} "
            "(on a Jetson, see docs/jetson.md)"
        )
    try:
        found = TensorRT(importlib.import_module(name))
    except (ImportError, OSError) as error:
        raise InputError(f"{name} is installed but does not load ({error})") from error
    if not found.rtx and tuple(map(int, found.api.__version__.split(".")[:2])) < (10, 3):
        raise InputError(f"{found.name} is too old; fastfill needs 10.3 (JetPack 6.1) or later")
    return found


def gpu_name(device: torch.device) -> str:
    card = torch.cuda.get_device_properties(device)
    return f"{card.name[:48]} (sm_{card.major}{card.minor})"
