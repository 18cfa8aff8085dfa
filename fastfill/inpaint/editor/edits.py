"""An edit that is ready to be filled and saved."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fastfill.inpaint.editor.models import Models
from fastfill.inpaint.layouts import layout_kind
from fastfill.io.edit_files import EditOutputs, write_image
from fastfill.io.guide_files import write_layout
from fastfill.io.guides import Guide
from fastfill.io.images import Photo
from fastfill.io.panoptic import Panoptic
from fastfill.ranks import Ranks


@dataclass(frozen=True, eq=False)
class Edit:
    """Holds a hole and the layout to fill it under. Each call of `fill` gives one variant."""

    editor: Models
    photo: Photo
    """What the fill starts from."""
    restore: Callable[[Photo], Any]
    hole: np.ndarray
    """Bool [H, W]: what the model fills."""
    layout: Panoptic
    count: int = 0
    """How many instances it concerns."""
    pasted: np.ndarray | None = None
    """Bool [H, W]: where `photo` has been changed already."""
    kind: str = "panoptic"
    """The best form of the guide, or "none". The model draws boundaries sharply, so guessed ones are left out."""
    solid: np.ndarray | None = None
    """Bool [H, W]: the things that the model draws, which are opaque whatever surrounds them."""

    @property
    def guide(self) -> Guide | None:
        """The layout as the model is given it."""
        return None if self.kind == "none" else self.layout.guide(layout_kind(self.editor.model.runtime, self.kind))

    @property
    def region(self) -> np.ndarray:
        """Bool [H, W]. No pixel outside it changes."""
        return self.hole if self.pasted is None else self.hole | self.pasted

    def fill(self, seed: int = 0) -> Any:
        """Return the edited image, of the kind that was given. Another seed gives another variant."""
        return self.restore(self._fill_photo(seed))

    def save_layout(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the layout as a COCO panoptic PNG with its JSON beside it, which `read_guide` opens."""
        write_layout(self.layout, path, overwrite)

    def write(self, outputs: EditOutputs, ranks: Ranks) -> None:
        """Fill and write the variants, which the `ranks` divide, and then the layout and region if they are wanted."""
        for seed, path in ranks.split(outputs.variants):
            outputs.write(self._fill_photo(seed), path)
        if ranks.leads and outputs.save_layout:
            self.save_layout(outputs.save_layout, outputs.overwrite)
        if ranks.leads and outputs.save_region:
            write_image(Image.fromarray(self.region * np.uint8(255)), outputs.save_region)
        ranks.gather(None)  # every file exists when any rank returns

    def _fill_photo(self, seed: int) -> Photo:
        return self.editor.model.fill_photo(self.photo, self.hole, self.guide, seed, self.solid)[0]
