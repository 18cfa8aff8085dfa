"""Fitting crops to an exported network's sizes."""

from pathlib import Path

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastfill.runtime.exported import ExportedConfig, ExportedRuntime, Sizes


class Echo(ExportedRuntime):
    """Fills with the noise, which shows whether each pixel came back to its place."""

    def run(self, feed):
        assert feed["mask"].shape == self.sizes.most
        assert feed["latent"].shape[0] == feed["guide"].shape[0] == self.sizes.most[0]
        return np.where(feed["mask"][..., None], feed["noise"][:, 0, ..., None] * 255, feed["image"])


shapes = st.tuples(st.integers(1, 3), st.integers(4, 30), st.integers(4, 30))


@given(fixed=shapes, shape=shapes, fraction=st.sampled_from([0.01, 0.5]))
def test_tiles_and_mirrors_fill_every_pixel_of_the_hole_and_no_other(fixed, shape, fraction):
    runtime, (n, h, w) = Echo(Path(), ExportedConfig(16, 1), [Sizes.of(fixed)], "", False), shape
    image, noise, hole = torch.rand(n, 3, h, w), torch.rand(n, 2, h, w), (torch.rand(n, 1, h, w) < fraction).float()
    filled = runtime(image, hole, None, torch.zeros(n, 1), noise)
    torch.testing.assert_close(filled, torch.where(hole > 0, noise[:, :1] * 2 - 1, image))
