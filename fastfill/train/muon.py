"""Muon (Jordan et al. 2024) for convolutions, and Adam for everything else."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

MOMENTUM = 0.9
MIN_SIDE = 16  # a weight whose matrix has fewer rows or columns is left to Adam


def orthogonalise(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Bring the singular values of wide matrices, all of as many rows, near 1 by Newton-Schulz steps.

    The steps are taken on the small Gram matrices, together, so that each wide one is multiplied only twice. That
    squares the condition number, which is why this is in fp32.
    """
    gram = torch.stack([x @ x.T for x in matrices])
    norm = gram.norm(dim=(1, 2), keepdim=True).clamp_min(1e-30)
    gram, identity = gram / norm, torch.eye(gram.shape[1], device=gram.device)
    product = identity
    for last in (False, False, False, True):
        step = torch.baddbmm(3.4445 * identity - 4.775 * gram, gram, gram, alpha=2.0315)
        product = step @ product
        gram = gram if last else step @ gram @ step
    return [factor @ x for factor, x in zip(product * norm.rsqrt(), matrices, strict=True)]


class Muon(torch.optim.Adam):
    """Moves each convolution along its orthogonalised momentum, by about the learning rate per element.

    `torch.optim.Muon` takes only matrices and works in bf16, which most CPUs emulate.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, betas: tuple[float, float], decay: float = 0) -> None:
        self.decay = decay
        weights = list(weights)
        filters = [w for w in weights if w.ndim == 4 and min(len(w), w[0].numel()) >= MIN_SIDE]
        chosen = set(filters)
        super().__init__(
            [{"params": [w for w in weights if w not in chosen]}, {"params": filters}], lr, betas, fused=True
        )

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        lr, by_rows = torch.as_tensor(self.param_groups[0]["lr"]), defaultdict(list)
        for weight in self.param_groups[1]["params"]:
            if weight.grad is not None:
                if not self.state[weight]:
                    self.state[weight].update(step=weight.new_zeros(()), momentum=torch.zeros_like(weight))
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
                direction = _as_wide_matrix(weight.grad.lerp_(momentum, MOMENTUM))
                by_rows[len(direction)].append((_as_wide_matrix(weight), direction))
                weight.grad = None  # which hides it from Adam
        if self.decay and by_rows:
            torch._foreach_mul_(self.param_groups[1]["params"], 1 - lr * self.decay)
        for pairs in by_rows.values():
            matrices, directions = zip(*pairs, strict=True)
            for matrix, direction in zip(matrices, orthogonalise(directions), strict=True):
                matrix.addcmul_(direction, lr, value=-(matrix.shape[1] ** 0.5))
        super().step()


def _as_wide_matrix(filters: Tensor) -> Tensor:
    """View a contiguous filter bank as a matrix with no more rows than columns."""
    matrix = filters.view(len(filters), -1)
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
