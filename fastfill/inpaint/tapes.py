"""Inference on the CPU: a list of a pass's kernel calls, for each size of input that comes up again.

Every kernel flushes the interpreter out of the cache, so the layers' Python costs as much as a small pass's arithmetic.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fastfill.ops import backend

RECORDED_PASS = 3  # recording costs about what three replays save
MOST_SIZES = 64


class _Slot(int):
    """Stands for an input of the pass, or for what an earlier step made."""


class _Group(list[Any]):
    """A list of arguments, of which some are slots."""


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[_Slot]
    spent: list[_Slot]  # those that no later step reads


class _Recorder(TorchFunctionMode):
    """Notes each call that makes a tensor. Weights are noted by reference, so a change to one is seen."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.slots, self.count = WeakTensorKeyDictionary(), 0
        self.last_use: dict[_Slot, int] = {}

    def name(self, tensors: Iterable[Tensor | None]) -> list[_Slot]:
        names = []
        for tensor in tensors:
            names.append(slot := _Slot(self.count))
            self.count += 1
            if tensor is not None:
                self.slots[tensor] = slot
        return names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = result if isinstance(result, tuple | list) else [result]
        if not tensors or not isinstance(tensors[0], Tensor):
            return result
        if func.__name__ in ("to", "contiguous", "as_tensor") and result is args[0]:
            return result
        read: list[_Slot] = []
        args, kwargs = [self._noted(a, read) for a in args], {k: self._noted(a, read) for k, a in kwargs.items()}
        if read or tensors[0]._base is None:  # a view of a weight needs making only once
            results = self.name(tensors)
            self.last_use.update(dict.fromkeys([*read, *results], len(self.steps)))
            self.steps.append(_Step(func, args, kwargs, results, []))
        return result

    def _noted(self, value: Any, read: list[_Slot]) -> Any:
        if isinstance(value, Tensor) and value in self.slots:
            read.append(self.slots[value])
            return read[-1]
        if isinstance(value, tuple | list) and any(isinstance(each, Tensor) and each in self.slots for each in value):
            return _Group(self._noted(each, read) for each in value)
        return value


class Tape:
    """The calls that `run(*inputs)` makes. They must not depend on the inputs' values, as for a CUDA graph."""

    def record(self, run: Callable[..., Tensor], inputs: Sequence[Tensor | None]) -> Tensor:
        recorder = _Recorder()
        inputs = [None if t is None else t.view_as(t) for t in inputs]  # one tensor may be given twice
        recorder.name(inputs)
        with recorder:
            result = run(*inputs)
        self._steps, self._count, self._result = recorder.steps, recorder.count, recorder.slots[result]
        for slot, step in recorder.last_use.items():
            if slot != self._result:
                self._steps[step].spent.append(slot)
        return result

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        values: list[Any] = [*inputs, *[None] * (self._count - len(inputs))]
        for function, args, kwargs, results, spent in self._steps:
            named = kwargs and dict(zip(kwargs, _filled(kwargs.values(), values), strict=True))
            made = function(*_filled(args, values), **named)
            values[results[0] : results[-1] + 1] = made if isinstance(made, tuple | list) else [made]
            del made, named
            for slot in spent:
                values[slot] = None
        return values[self._result]


def _filled(args: Iterable[Any], values: list[Any]) -> list[Any]:
    return [values[a] if type(a) is _Slot else _filled(a, values) if type(a) is _Group else a for a in args]


class Taped:
    """Runs a network with gradients off, from a tape once a size has come up often enough to pay for one."""

    def __init__(self, network: Callable[..., Tensor]) -> None:
        self.network = network
        self._passes: Counter[Any] = Counter()
        self._tapes: dict[Any, Tape] = {}

    def __call__(self, *inputs: Tensor | None, **settings: Hashable) -> Tensor:
        key = (
            backend.current(),
            *settings.items(),
            *(None if t is None else (t.shape, t.stride(), t.dtype) for t in inputs),
        )
        if tape := self._tapes.get(key):
            return tape(*inputs)
        if key not in self._passes and len(self._passes) >= MOST_SIZES:
            self._passes.clear()
            self._tapes.clear()
        self._passes[key] += 1
        if self._passes[key] < RECORDED_PASS:
            return self.network(*inputs, **settings)
        result = (tape := Tape()).record(partial(self.network, **settings), inputs)
        self._tapes[key] = tape
        return result
