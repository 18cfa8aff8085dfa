"""Scores that compare two whole sets of features, [N, D] each. They need N well above D."""

import numpy as np

from fastfill.errors import require


def fid_samples(width: int) -> int:
    """Return the fewest images whose covariance has full rank. With fewer, FID mostly measures their number."""
    return width + 1


def ids_samples(width: int) -> int:
    """Return the fewest images for U-IDS and P-IDS. Near N = D any two sets are separable, and both fall to 0."""
    return 2 * width


def frechet_distance(real: np.ndarray, fake: np.ndarray) -> float:
    """Compute the Fréchet distance between Gaussians fitted to the two sets, with unbiased covariances."""
    a, b = np.cov(real, rowvar=False), np.cov(fake, rowvar=False)
    values, vectors = np.linalg.eigh(a)
    root = vectors * np.sqrt(values.clip(0))
    cross = np.sqrt(np.linalg.eigvalsh(root.T @ b @ root).clip(0)).sum()  # the trace of (a b)^1/2, in real numbers
    shift = real.mean(0, dtype=np.float64) - fake.mean(0, dtype=np.float64)
    return max(float(shift @ shift + a.trace() + b.trace() - 2 * cross), 0.0)


def discriminative_scores(real: np.ndarray, fake: np.ndarray) -> tuple[float, float]:
    """Compute U-IDS, a linear SVM's training error, and P-IDS, how often it finds a fill more real than its image."""
    features, labels = np.concatenate([real, fake]), np.repeat([1, -1], len(real))
    realness = require("sklearn.svm", "train").LinearSVC(dual=False).fit(features, labels).decision_function(features)
    errors = (realness > 0) != (labels > 0)
    return float(errors.mean()), float(np.mean(realness[len(real) :] > realness[: len(real)]))
