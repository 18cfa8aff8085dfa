"""An ONNX Runtime session that survives a copy and a fork."""

import ctypes
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastfill.errors import InputError, require
from fastfill.runtime.devices import choose_device
from fastfill.runtime.exported import Feed

UINT8 = "tensor(uint8)"
_CUDA = "CUDAExecutionProvider"


class Session:
    """An ONNX Runtime session, which a copy or a forked process opens anew from the model's bytes."""

    def __init__(self, path: Path, model: bytes, device: str | torch.device | None) -> None:
        self._source = path.absolute(), model, device
        self._session = _open_session(path, model, device)
        self.inputs, self.on_gpu = self._session.get_inputs(), _CUDA in self._session.get_providers()
        self.description = f"ONNX Runtime on {'cuda' if self.on_gpu else 'cpu'}"
        _sessions.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, self._source

    def run(self, feed: Feed) -> np.ndarray:
        """Return the model's first output. Only one thread at a time may call this."""
        if self._session is None:
            self._session = _open_session(*self._source)
        return self._session.run(None, feed)[0]

    def abandon(self) -> None:
        """Leak the session in a forked child, where its destructor would wait for threads that do not exist."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None


def _abandon_sessions() -> None:
    for session in _sessions:
        session.abandon()


_sessions = weakref.WeakSet[Session]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)


def _open_session(path: Path, model: bytes, device: str | torch.device | None) -> Any:
    """Open a session, by default on a GPU if this ONNX Runtime is built for one."""
    ort = require("onnxruntime", "onnx")
    place = choose_device(device if device is not None or _CUDA in ort.get_available_providers() else "cpu")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4  # errors are raised anyway
    options.enable_mem_pattern = False  # it would keep a memory pattern for every size of crop that it ever saw
    # Idle threads must leave the cores to the work between crops.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.absolute().parent)
    )
    providers: list[Any] = ["CPUExecutionProvider"]
    if place.type != "cpu":
        if place.type != "cuda" or _CUDA not in ort.get_available_providers():
            raise InputError(f"this ONNX Runtime cannot use {place}; for CUDA, replace it with onnxruntime-gpu")
        # Crops come in many sizes, and the default times every algorithm for each new one.
        providers.insert(0, (_CUDA, {"device_id": place.index or 0, "cudnn_conv_algo_search": "HEURISTIC"}))
    try:
        return ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(f"{path}: not a model that ONNX Runtime can open ({cause_of(error)})") from error


def cause_of(error: Exception) -> str:
    """Return the first line of an ONNX Runtime error, without its codes."""
    return str(error).strip().partition("\n")[0].split(" : ", 3)[-1]
