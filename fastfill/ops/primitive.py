"""What ties an op's PyTorch reference to its kernels, to autograd and to `torch.compile`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from fastfill.kernels.arguments import GROUPS
from fastfill.ops import backend

Kernel = Callable[..., Any]
Gradients = Mapping[str, Tensor | None]
MemoryFormat = Callable[..., torch.memory_format]

_PLAIN = (Tensor, torch.nn.Parameter)


def channels_last(*_: Any) -> torch.memory_format:
    return torch.channels_last


def contiguous(*_: Any) -> torch.memory_format:
    return torch.contiguous_format


def flatten(args: Iterable[Any]) -> list[Any]:
    """Return `args` with each group, such as an `Epilogue`, replaced by its fields."""
    flat: list[Any] = []
    for arg in args:
        if isinstance(arg, GROUPS):
            flat += flatten(arg)
        else:
            flat.append(arg)
    return flat


def needs_grad(*args: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in flatten(args))


def _flat_types(types: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, kind in types.items():
        flat |= _flat_types(get_type_hints(kind), f"{prefix}{name}_") if kind in GROUPS else {prefix + name: kind}
    return flat


def _reader(kind: Any) -> Callable[[Iterator[Any]], Any]:
    """Return a function that takes one argument of this type from flattened values."""
    if kind not in GROUPS:
        return next
    fields = [_reader(field) for field in get_type_hints(kind).values()]
    return lambda values: kind(*[read(values) for read in fields])


class Primitive:
    """Runs a function of tensors on a kernel, or else as its PyTorch `reference`.

    Arguments are positional and already checked, and the first is a tensor. A kernel takes the same arguments, and
    returns new tensors in the memory format that `memory_format(*args)` names. `table.py` supplies the kernels.
    A primitive without `differentiate` runs its reference whenever a gradient is wanted.

    `torch.library` and autograd see only flat arguments, which `flat_names` lists: the field `bias` of the argument
    `epilogue` is `epilogue_bias` there.
    """

    def __init__(self, reference: Callable[..., Any], memory_format: MemoryFormat = channels_last) -> None:
        self.reference, self.memory_format, self.name = reference, memory_format, reference.__name__
        self.kernels: dict[str | None, Kernel] = {}
        """By `backend.target`."""
        self.function: Any = None

        types = get_type_hints(reference)
        returned, flat_types = types.pop("return"), _flat_types(types)
        self.names, self.flat_names = list(types), list(flat_types)
        self._readers = [_reader(kind) for kind in types.values()]

        def launch(*flat: Any) -> Any:
            return self._launch(*self.unflatten(flat))

        positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, positional, annotation=kind) for name, kind in flat_types.items()]
        launch.__signature__ = inspect.Signature(parameters, return_annotation=returned)  # type: ignore[attr-defined]
        self.qualified = f"fastfill::{self.name}"
        torch.library.define(self.qualified, torch.library.infer_schema(launch, mutates_args=()))
        torch.library.impl(self.qualified, "default", launch)
        torch.library.register_fake(self.qualified, lambda *flat: self.fallback(*self.unflatten(flat)))
        self.op = getattr(torch.ops.fastfill, self.name).default

    def unflatten(self, flat: Iterable[Any]) -> list[Any]:
        """Undo `flatten`."""
        values = iter(flat)
        return [read(values) for read in self._readers]

    def differentiate(self, save: Callable[..., None], backward: Callable[[Any, Tensor, set[str]], Gradients]) -> None:
        """Register the gradient.

        `save(ctx, output, *args)` keeps what `backward(ctx, dy, wanted)` needs. That takes the flat names of the
        arguments that want a gradient, and returns the gradients under those names. It must be built from
        differentiable ops, which gives every higher order.
        """

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
            save(ctx, output, *self.unflatten(inputs))

        def flat_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
            gradients = backward(ctx, dy, set(compress(self.flat_names, ctx.needs_input_grad)))
            return tuple(map(gradients.get, self.flat_names))

        torch.library.register_autograd(self.qualified, flat_backward, setup_context=setup_context)

        # The same gradient without the dispatcher, which costs more than a small layer's kernel.
        def forward(ctx: Any, *flat: Any) -> Tensor:
            args = self.unflatten(flat)
            output = self._launch(*args)
            save(ctx, output, *args)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(flat_backward)}
        self.function = type(self.name, (torch.autograd.Function,), methods)

    def __call__(self, *args: Any) -> Any:
        x = args[0]
        kernel = None if torch.compiler.is_exporting() else self.kernels.get(backend.target(x))
        if kernel is None:
            return self.reference(*args)
        grad = needs_grad(*args)
        if grad and self.function is None:
            return self.reference(*args)
        if torch.compiler.is_compiling() or type(x) not in _PLAIN:
            return self.op(*flatten(args))
        if grad:
            return self.function.apply(*flatten(args))
        # A mode that records calls, as a tape does, takes the kernel whole.
        return handle_torch_function(kernel, (x,), *args) if has_torch_function_unary(x) else kernel(*args)

    def fallback(self, *args: Any) -> Any:
        """Run the reference in a kernel's place: return new tensors, in the kernels' memory format."""

        def formatted(y: Tensor) -> Tensor:
            return y.clone(memory_format=self.memory_format(*args) if y.ndim == 4 else torch.contiguous_format)

        result = self.reference(*args)
        return formatted(result) if isinstance(result, Tensor) else tuple(formatted(y) for y in result)

    def _launch(self, x: Tensor, *args: Any) -> Any:
        return self.kernels.get(backend.target(x), self.fallback)(x, *args)


def primitive(memory_format: MemoryFormat = channels_last) -> Callable[[Callable[..., Any]], Primitive]:
    """Return a decorator that makes a `Primitive` of its reference."""
    return lambda reference: Primitive(reference, memory_format)
