"""Finding TensorRT, and the label that says what an engine is and where it runs."""

import functools
import importlib
import importlib.util
import logging
import re
import sys
from collections import deque
from dataclasses import astuple, dataclass
from types import ModuleType
from typing import Any

import torch

from fastfill.errors import InputError, install_line
from fastfill.runtime.exported import FORMAT_VERSION

ANY_RTX = "any RTX GPU"
"""The GPU in the label of an engine that was built without one. `TensorRT.check_gpu` excludes Turing."""
_RTX_MODULES = ("tensorrt_rtx", "tensorrt_rtx_bindings")
_LABEL = re.compile(rb"fastfill (\d+);(\d+);(\d+);(\d+);([ -:<-~]{1,48});([ -:<-~]{1,80});")

log = logging.getLogger("fastfill")


@dataclass(frozen=True)
class Label:
    """Says what an engine is and where it runs.

    It is stored as the engine's name, which holds 128 characters, so any TensorRT program can load the file.
    """

    size: int
    multiple: int
    guides: int
    """A bit for each of `GUIDE_KINDS`."""
    library: str
    gpu: str
    format: int = FORMAT_VERSION

    def __str__(self) -> str:
        return f"fastfill {self.format};{';'.join(map(str, astuple(self)[:-1]))};"

    def fits(self, gpu: str) -> bool:
        """Return whether the engine is for the GPU of this `gpu_name`. A label may stop at one of its commas."""
        return self.gpu == ANY_RTX or f"{gpu},".startswith(f"{self.gpu},")

    @classmethod
    def find(cls, data: bytes) -> "Label | None":
        """Find the label in an engine's name or file. That works even if this TensorRT cannot load the engine."""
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
        warned = set[str]()

        class Logger(api.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                message = " ".join(message.split())
                if int(severity) <= int(api.ILogger.Severity.ERROR):
                    errors.append(message)
                elif int(severity) == int(api.ILogger.Severity.WARNING) and message not in warned:
                    warned.add(message)
                    log.warning("TensorRT warns: %s", message)

        self.logger = Logger()

    def start(self, kind: Any) -> Any:
        """Create the library's `Builder` or `Runtime`, which is where it first uses the driver."""
        try:
            return kind(self.logger)
        except TypeError as error:  # how the bindings report that the library returned no object
            package = "tensorrt-rtx-cu12-libs and -bindings" if self.rtx else "tensorrt-cu12"
            raise InputError(
                f"{self.name} does not start ({self.cause()}); if nvidia-smi shows CUDA 12, update the driver, "
                f"or uninstall TensorRT's cu13 packages and install {package}"
            ) from error

    def check_gpu(self, device: torch.device) -> None:
        """Refuse TensorRT-RTX on Turing, where it lacks the fp32 matrix products that every exported graph has."""
        if self.rtx and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            raise InputError(
                f"{self.name} needs compute capability 8.0 for fastfill's models, and this is {gpu_name(device)}; "
                f"build the engine here with full TensorRT, after: {install_line('tensorrt')}"
            )

    def cause(self) -> str:
        """Return the first error since the last call."""
        first = self._errors[0] if self._errors else "it gave no reason"
        self._errors.clear()
        return first


@functools.cache
def find_tensorrt() -> TensorRT:
    """Import TensorRT. If both kinds are installed, TensorRT-RTX is used only without a GPU, where it alone builds."""
    names = ("tensorrt", *_RTX_MODULES) if torch.cuda.is_available() else (*_RTX_MODULES, "tensorrt")
    name = next(filter(importlib.util.find_spec, names), None)
    if name is None and sys.platform == "darwin":
        raise InputError("TensorRT is not published for macOS")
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
    """Return the GPU's name, with what tells apart GPUs of one name: every Jetson Orin module is called "Orin"."""
    card = torch.cuda.get_device_properties(device)
    name = f"{card.name[:48]} (sm_{card.major}{card.minor}), {card.multi_processor_count} SMs"
    # A module has a power of two of memory, of which its firmware keeps a part that varies.
    return f"{name}, {2 ** (card.total_memory >> 30).bit_length()} GB" if card.is_integrated else name
