"""The choice among a primitive's GPU kernels: check each against the reference, time those that agree, rank them."""

import logging
import re
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfill.kernels import memory_format, tiles
from fastfill.ops import backend
from fastfill.ops.checks import no_autocast
from fastfill.ops.gpu import card as cards
from fastfill.ops.primitive import Kernel, Primitive, flatten

REFERENCE = "PyTorch"

# The largest error allowed, as a fraction of the largest value. fp32 gets fp16's, as either side may use TF32.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}

log = logging.getLogger("fastfill")
_trials = threading.RLock()  # one at a time, or they would spoil each other's timings
_reported: set[str] = set()


class Disagreement(Exception):
    """Raised when a kernel's result is not the reference's, or it reached outside its tensors."""


class Candidates(NamedTuple):
    """Lists a primitive's GPU kernels by name. The two callbacks take the primitive's arguments as keywords."""

    kernels: Mapping[str, Kernel]
    shortlist: Callable[..., Sequence[str]] | None = None
    """Names the kernels to try on these arguments. Without it, all are tried."""
    adapt: Callable[..., Mapping[str, Any]] | None = None
    """Given random arguments, returns replacements for those that would make a poor check."""
    unbatched: Sequence[str] = ()
    """The flat names of the tensors that have no batch dimension."""
    sizes: Sequence[str] = ()
    """The flat names of the arguments that only repeat the image's size."""


class Choice:
    """Runs `op` on the fastest of its candidates that is right."""

    def __init__(self, op: Primitive, candidates: Candidates) -> None:
        self.op, self.candidates = op, candidates
        self.kernels = {**candidates.kernels, REFERENCE: op.fallback}

    def __call__(self, *args: Any) -> Any:
        card = cards.card_for(args[0].device)
        # The op has cast its input already, and autocast would narrow the sums within.
        with card.current(), no_autocast(args[0]):
            if any(isinstance(a, Tensor) and not a.numel() for a in args[:2]):
                return self.kernels[REFERENCE](*args)
            for name in self._ranked(card, args):
                try:
                    return self.kernels[name](*args)
                except torch.OutOfMemoryError:
                    raise
                except OverflowError:  # too large for this kernel
                    continue
                except Exception as error:
                    self.kernels[REFERENCE](*args)  # if this raises too, the arguments are at fault
                    self._drop(card, name, error)
                    card.wait()  # raises after a fault that ends the CUDA context
            if backend.current() == "fused":
                raise backend.NoKernel(f"no GPU kernel can run {self.op.name} here; `fastfill doctor` says why")
            return self.kernels[REFERENCE](*args)

    def shortlist(self, args: Sequence[Any]) -> Sequence[str]:
        """Name the kernels to try on these arguments."""
        choose = self.candidates.shortlist
        return choose(**dict(zip(self.op.names, args, strict=True))) if choose else list(self.kernels)

    def key(self, args: Sequence[Any]) -> str:
        """Describe what selects a kernel's code, and the amount of work to within a factor of four."""
        parts, work = [self.op.name, tiles.precision(args[0].dtype)], 0
        for name, a in zip(self.op.flat_names, flatten(args), strict=True):
            if isinstance(a, Tensor):
                if name in self.candidates.unbatched:
                    parts.append(f"{a.dtype}{list(a.shape)}")
                elif a.ndim == 4:
                    n, c, h, w = a.shape
                    work = max(work, n * h * w)
                    parts.append(f"{a.dtype}:{c}:{_form(a)}{':map' * (h * w > 1)}")
            elif not isinstance(a, float) and name not in self.candidates.sizes:
                parts.append("-" if a is None else str(a if isinstance(a, int) else list(a)))
        return f"{' '.join(parts)} 4^{work.bit_length() // 2}".replace("torch.", "")

    def _ranked(self, card: cards.Card, args: Sequence[Any]) -> Iterator[str]:
        """Yield the kernels to try before the reference."""
        key, findings = self.key(args), card.findings
        if self._needs_trial(card, key) and not card.capturing():  # a capture runs nothing, so it can check nothing
            if not findings.rankings and not card.too_old and _first_report(card.name):
                log.warning("fastfill is compiling, checking and timing its kernels on the %s, once", card.name)
            # With too little memory for a trial, this call runs the reference and a later one tries again.
            with _trials, torch.no_grad(), suppress(torch.OutOfMemoryError):
                if self._needs_trial(card, key):
                    self._rank(card, key, args)
        for name in findings.rankings.get(key, ()):
            if name == REFERENCE and backend.current() != "fused":
                return
            if name != REFERENCE and self._is_usable(card, name):
                yield name

    def _needs_trial(self, card: cards.Card, key: str) -> bool:
        """Return whether the shape is new, or an error in an earlier process kept a candidate out of its ranking."""
        untimed = card.findings.untimed.get(key)
        return key not in card.tried and (untimed is None or any(self._is_usable(card, name) for name in untimed))

    def _rank(self, card: cards.Card, key: str, args: Sequence[Any]) -> None:
        findings = card.findings
        names = findings.rankings[key] + findings.untimed[key] if key in findings.rankings else self.shortlist(args)
        times = self._trial(card, [name for name in names if self._is_usable(card, name)], args)
        untimed = sorted(name for name in names if name not in times and not self._is_ruled_out(card, name))
        findings.rank(key, sorted(times, key=times.__getitem__), untimed)
        card.tried.add(key)

    def _trial(self, card: cards.Card, names: Sequence[str], args: Sequence[Any]) -> dict[str, float]:
        """Return the milliseconds of each kernel that runs and agrees with the reference."""
        card.wait()  # so that an earlier fault is not blamed on a kernel of ours
        probe = self._probe(args)
        expected = self.op.reference(*self.op.unflatten(a.float() if torch.is_tensor(a) else a for a in flatten(probe)))
        times: dict[str, float] = {}
        for name in names:
            try:
                if name != REFERENCE:
                    _compare(self.kernels[name](*probe), expected, TOLERANCE[args[0].dtype])
                times[name] = card.milliseconds(partial(self.kernels[name], *args))
            except torch.OutOfMemoryError:
                if not times:
                    raise
            except OverflowError:
                continue
            except Exception as error:
                # A bad address ends the CUDA context, so trying that kernel again would stop every later process.
                bad_address = re.search("illegal memory access|misaligned address", str(error))
                self._drop(card, name, Disagreement(bad_address[0]) if bad_address else error)
                card.wait()
        return times

    def _probe(self, args: Sequence[Any]) -> list[Any]:
        """Return random arguments like `args`, whose own values could hide a fault: zero weights, or overflows."""
        random = torch.Generator(args[0].device).manual_seed(0)
        named = zip(self.op.flat_names, flatten(args), strict=True)
        flat = (_random_like(a, random, name in self.candidates.unbatched) for name, a in named)
        probe = dict(zip(self.op.names, self.op.unflatten(flat), strict=True))
        if self.candidates.adapt:
            probe |= self.candidates.adapt(**probe)
        return list(probe.values())

    def _subject(self, name: str) -> str:
        return f"{self.op.name} on {name}"

    def _is_ruled_out(self, card: cards.Card, name: str) -> bool:
        return name.startswith(card.unavailable) or self._subject(name) in card.findings.wrong

    def _is_usable(self, card: cards.Card, name: str) -> bool:
        return not self._is_ruled_out(card, name) and self._subject(name) not in card.failed

    def _drop(self, card: cards.Card, name: str, error: Exception) -> None:
        """Stop using a kernel on this card, for any shape: for good if it disagreed, and otherwise in this process."""
        subject, wrong = self._subject(name), isinstance(error, Disagreement)
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        reason = textwrap.shorten(f"{type(error).__name__}: {error}", 400)
        card.failed.add(subject)
        card.findings.drop(subject, reason, wrong)
        if _first_report(reason):  # a missing compiler stops every kernel for the same reason
            until = "again" if wrong else "in this process"
            message = f"fastfill will not run {subject} {until} ({reason}); `fastfill doctor` lists such kernels"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _form(t: Tensor) -> str:
    return "strided" if not memory_format.is_pixels(t) else "aligned" if memory_format.is_aligned(t) else "unaligned"


def _first_report(subject: str) -> bool:
    new = subject not in _reported
    _reported.add(subject)
    return new


def _random_like(t: Any, random: torch.Generator, unbatched: bool) -> Any:
    """Return random values with the strides and alignment of `t`, for at most two images."""
    if not isinstance(t, Tensor):
        return t
    t = t if unbatched else t[:2]
    offset = t.data_ptr() % 16 // t.itemsize
    extent = offset + 1 + sum((side - 1) * stride for side, stride in zip(t.shape, t.stride(), strict=True))
    return t.new_empty(extent).normal_(generator=random).as_strided(t.shape, t.stride(), offset)


def _compare(results: Any, expected: Any, tolerance: float) -> None:
    pairs = [(results, expected)] if isinstance(expected, Tensor) else zip(results, expected, strict=True)
    for result, wanted in pairs:
        if result.shape != wanted.shape:
            raise Disagreement(f"its result is {list(result.shape)}, not {list(wanted.shape)}")
        # Rounding goes by the size of the terms, which reach about 4, even where a result is clamped or small.
        error = ((result - wanted).abs().max() / wanted.abs().max().clamp(min=4)).item() if wanted.numel() else 0
        if not error <= tolerance:
            raise Disagreement(f"its result is {error:.1%} away from the reference")
