"""Muon (Jordan et al. 2024) for convolutions, and Adam for everything else."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9
SMALLEST = 16  # a filter bank with a side under this is left to Adam


def orthogonalise(x: Tensor) -> Tensor:
    """Bring the singular values of wide matrices [N, rows, columns] near 1, by Newton-Schulz steps.

    The steps are taken on the small Gram matrix, so that the wide one is multiplied only twice. That squares the
    condition number, which is why this is in fp32.
    """
    gram = x @ x.mT
    norm = gram.norm(dim=(1, 2), keepdim=True).clamp_min(1e-30)
    gram, identity = gram / norm, torch.eye(x.shape[1], device=x.device)
    product = identity
    for last in (False, False, False, True):
        step = torch.baddbmm(3.4445 * identity - 4.775 * gram, gram, gram, alpha=2.0315)
        product = step @ product
        gram = gram if last else step @ gram @ step
    return product * norm.rsqrt() @ x


class Muon(torch.optim.Adam):
    """Each convolution moves along its orthogonalised momentum, by about the learning rate per element.

    `torch.optim.Muon` takes only matrices and works in bf16, which most CPUs emulate.
    """

    def __init__(self, weights: Iterable[Tensor], rate: float, betas: tuple[float, float]) -> None:
        weights = list(weights)
        filters = [w for w in weights if w.ndim == 4 and min(len(w), w[0].numel()) >= SMALLEST]
        chosen = set(filters)
        super().__init__(
            [{"params": [w for w in weights if w not in chosen]}, {"params": filters}], rate, betas, fused=True
        )

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        rate, alike = self.param_groups[0]["lr"], defaultdict(list)
        for weight in self.param_groups[1]["params"]:
            if weight.grad is not None:
                if not self.state[weight]:
                    self.state[weight].update(step=weight.new_zeros(()), momentum=torch.zeros_like(weight))
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
                alike[weight.shape].append((weight, weight.grad.lerp_(momentum, MOMENTUM).flatten(1)))
                weight.grad = None  # which hides it from Adam
        for pairs in alike.values():
            x = torch.stack([direction for _, direction in pairs])
            x = orthogonalise(x) if x.shape[1] <= x.shape[2] else orthogonalise(x.mT).mT
            for (weight, _), direction in zip(pairs, x, strict=True):
                weight.add_(direction.reshape(weight.shape), alpha=-rate * max(direction.shape) ** 0.5)
        super().step()
