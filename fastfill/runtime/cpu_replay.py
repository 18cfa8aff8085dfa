"""Inference on the CPU from tapes: native lists of a forward pass's calls, for each size of input that comes up again.

Every kernel flushes the interpreter out of the cache, so the layers' Python is a large part of a small forward pass.
The extension's `Tape` records the kernels by itself, and is told here of the few calls to PyTorch between them.

Tapes save 26% of a whole fill on 320x240 video frames with one mask, and 16% to 20% with a logo-sized hole in 1080p.
On COCO images of mixed sizes they cost 1%. That is CPU time on one thread with the bundled model, recording included,
alternating with and without tapes over 150, 100 and 190 images.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.dlpack import from_dlpack, to_dlpack

from fastfill.kernels.arguments import GROUPS
from fastfill.ops import backend, extensions

RECORDED_CALL = 3  # recording costs about what three replays save
MAX_TAPES, MAX_COUNTED = 256, 4096  # of those used last; a folder of images comes back to some hundred sizes

Form = tuple[torch.Size, tuple[int, ...], torch.dtype]

_READ = object()  # stands for a tensor of the forward pass


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _tensors(each)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, GROUPS):
        return type(value)(*_mapped(change, list(value)))
    return type(value)(_mapped(change, each) for each in value) if type(value) in (tuple, list) else change(value)


def _form(t: Tensor) -> Form:
    return t.shape, t.stride(), t.dtype


def _replay(
    function: Callable[..., Any], template: Any, names: list[str], forms: list[Form], read: list[Any]
) -> list[Any]:
    lent = map(from_dlpack, read)
    args, named = _mapped(lambda value: next(lent) if value is _READ else value, template)
    made = _tensors(function(*args, **dict(zip(names, named, strict=True))))
    # Later steps rely on the memory format, which PyTorch may choose by the meaningless strides of dimensions of one.
    pairs = zip(made, forms, strict=False)
    return [to_dlpack(t if _form(t) == f else torch.empty_strided(f[0], f[1], dtype=f[2]).copy_(t)) for t, f in pairs]


class _Recorder(TorchFunctionMode):
    def __init__(self, calls: Any) -> None:
        super().__init__()
        self.calls = calls
        self.weights: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, steps = kwargs or {}, self.calls.steps()
        given = list(_tensors(values := [args, list(kwargs.values())]))
        weights = {id(t): t for t in given if not self.calls.holds(t.data_ptr())}
        result = func(*args, **kwargs)
        if not (made := list(_tensors(result))) and func.__name__ != "__setitem__":
            return result
        self.weights |= weights
        writes = not made or "out" in kwargs or (func.__name__.endswith("_") and not func.__name__.endswith("__"))
        is_view = made and any(t.untyped_storage() is made[0].untyped_storage() for t in given)
        if self.calls.steps() == steps and (writes or not is_view):
            made = [] if writes else made
            template = _mapped(lambda v: _READ if isinstance(v, Tensor) and id(v) not in weights else v, values)
            replay = partial(_replay, func, template, list(kwargs), list(map(_form, made)))
            self.calls.add_function(replay, _lend([t for t in given if id(t) not in weights]), _lend(made))
        return result


def _lend(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [to_dlpack(t) for t in tensors if t is not None]


def _own_copy(t: Tensor) -> Tensor:
    """Copy `t` with its strides, since inputs may share memory and a tape knows them by their addresses."""
    span = 1 + sum((side - 1) * stride for side, stride in zip(t.shape, t.stride(), strict=True))
    return t.as_strided([span], [1]).clone().as_strided(t.shape, t.stride())


class Tape:
    """Records and replays the calls that `run(*inputs)` makes.

    As for a CUDA graph, they must not depend on the inputs' values. Weights are recorded by their addresses, so a
    change of their values is seen.
    """

    def record(self, run: Callable[..., Tensor], inputs: Sequence[Tensor | None]) -> Tensor:
        inputs = [t if t is None else _own_copy(t) for t in inputs]
        self._calls = extensions.cpu.Tape(_lend(inputs))
        with self._calls, _Recorder(self._calls) as recorder:
            result = run(*inputs)
        self._calls.finish(to_dlpack(result))
        self._weights = list(recorder.weights.values())
        self._memory = [t.untyped_storage() for t in self._weights]
        self._addresses = list(map(Tensor.data_ptr, self._weights))
        return result

    def is_current(self) -> bool:
        """Return whether every weight is still where it was."""
        return self._addresses == list(map(Tensor.data_ptr, self._weights))

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        torch.get_num_threads()  # on a new Python thread, this is what passes PyTorch's setting on to OpenMP
        return from_dlpack(self._calls.run(_lend(inputs)))


class Taped:
    """Runs a network with gradients off, from a tape once a size has come up often enough to pay for one."""

    def __init__(self, network: Callable[..., Tensor]) -> None:
        self.network = network
        self._counts = lru_cache(MAX_COUNTED)(lambda key: itertools.count(1))
        self._tapes = lru_cache(MAX_TAPES)(lambda key: list[Tape]())

    def __call__(self, *inputs: Tensor | None, **settings: Hashable) -> Tensor:
        empty = any(t is not None and not t.numel() for t in inputs)
        if extensions.cpu is None or backend.current() == "reference" or torch.is_autocast_enabled("cpu") or empty:
            return self.network(*inputs, **settings)
        key = *settings.items(), *(None if t is None else _form(t) for t in inputs)
        if (count := next(self._counts(key))) < RECORDED_CALL:
            return self.network(*inputs, **settings)
        if (held := self._tapes(key)) and held[0].is_current():
            return held[0](*inputs)
        if count % RECORDED_CALL:  # its tape was dropped, and more sizes than fit must not mean a recording every time
            return self.network(*inputs, **settings)
        result = (tape := Tape()).record(partial(self.network, **settings), inputs)
        held[:] = [tape]
        return result
