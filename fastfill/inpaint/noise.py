"""Normal noise. Every image of a folder starts from the same seed, so the draws are cached."""

import functools
import json
import math

import numpy as np

BLOCK = 1 << 14  # draws in a cache entry; what is left over after whole blocks is drawn afresh


def normals(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return what `random.standard_normal(shape, np.float32)` would, and leave `random` in the same state."""
    out, state = np.empty(math.prod(shape), np.float32), json.dumps(random.bit_generator.state)
    whole = len(out) // BLOCK * BLOCK
    for start in range(0, whole, BLOCK):
        out[start : start + BLOCK], state = _block(state)
    random.bit_generator.state = json.loads(state)
    random.standard_normal(dtype=np.float32, out=out[whole:])
    return out.reshape(shape)


@functools.lru_cache(128)  # 8 MB
def _block(state: str) -> tuple[np.ndarray, str]:
    """Return the draws that follow a state of NumPy's default generator, and the state after them."""
    random = np.random.default_rng(0)
    random.bit_generator.state = json.loads(state)
    return random.standard_normal(BLOCK, np.float32), json.dumps(random.bit_generator.state)
