"""Making scenes in worker processes and filling their seams, with the same result for any number of workers."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from fastfill.data.plan import stream
from fastfill.data.workers import map_in_workers
from fastfill.errors import InputError
from fastfill.inpaint.loading import model_path, open_runtime
from fastfill.models.file import BUNDLED
from fastfill.paste.blends import Composite
from fastfill.paste.seams import SeamFiller
from fastfill.paths import PathLike

GPU_SCENES, CPU_SCENES = 16, 2  # that a worker takes at a time: enough to fill a GPU's batch, or few for even loads

S = TypeVar("S", bound=Composite)


class Renderer:
    """Finishes scenes whose gaps are about `width` pixels across. It needs `model` only if any blend `inpaints`."""

    def __init__(self, model: PathLike | None, device: str | None, *, inpaints: bool, width: int, seed: int) -> None:
        self.model, self.device, self.inpaints, self.width, self.seed = model, device, inpaints, width, seed
        self._fillers: dict[tuple[PathLike | None, str | None], SeamFiller] = {}  # by model and device

    def __getstate__(self) -> dict[str, Any]:
        """Leave out a model on the GPU, or every worker that gets a copy would start CUDA."""
        return {**self.__dict__, "_fillers": {key: each for key, each in self._fillers.items() if not each.on_gpu}}

    def filler(self) -> SeamFiller:
        """Return the seam filler, whose model is loaded on first use. A worker's is on the CPU."""
        key = self.model, "cpu" if get_worker_info() else self.device
        if key not in self._fillers:
            self._fillers[key] = SeamFiller(open_runtime(*key), self.width)
        return self._fillers[key]

    @property
    def on_gpu(self) -> bool:
        """Whether seams are filled on a GPU. This loads the model, if any blend needs one."""
        return self.inpaints and self.filler().on_gpu

    def model_fingerprint(self) -> str:
        """Return a digest of the model's file."""
        return hashlib.sha256((BUNDLED if self.model is None else model_path(self.model)).read_bytes()).hexdigest()[:16]

    def fill(self, scenes: list[S]) -> list[S]:
        """Fill, in place, the gaps of the scenes whose blend is "inpaint", and return all `scenes`."""
        if todo := [scene for scene in scenes if scene.blend == "inpaint"]:
            streams = [stream(self.seed, scene.number, "seams") for scene in todo]
            threads = torch.get_num_threads()
            torch.set_num_threads(1)  # as in a worker: the kernels' choice of method, and so their rounding, follows it
            try:
                self.filler()([scene.image for scene in todo], [scene.gap for scene in todo], streams)
            finally:
                torch.set_num_threads(threads)
        return scenes

    def batches(
        self, make: Callable[[int], S], indices: Sequence[int] | np.ndarray, size: int, workers: int
    ) -> Iterator[list[S]]:
        """Yield the filled scene `make(index)` for each of `indices`, in order and `size` at a time.

        `workers` processes make them. With a GPU, this process fills each batch's seams at once.
        """
        on_gpu = self.on_gpu
        batches = (indices[start : start + size] for start in range(0, len(indices), size))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores, as was asked
            results = map_in_workers(_Batches(make, None if on_gpu else self), batches, workers)
        for result in results:
            if isinstance(result, InputError):
                raise result
            yield self.fill(result) if on_gpu else result

    def scenes(self, make: Callable[[int], S], indices: Sequence[int] | np.ndarray, workers: int | None) -> Iterator[S]:
        """Yield the scenes of `batches` one by one. By default there is a worker for each of PyTorch's threads."""
        size = GPU_SCENES if self.on_gpu else CPU_SCENES
        workers = min(torch.get_num_threads() if workers is None else workers, -(-len(indices) // size))
        return chain.from_iterable(self.batches(make, indices, size, workers if workers > 1 else 0))


@dataclass
class _Batches(Dataset[list[S] | InputError], Generic[S]):
    make: Callable[[int], S]
    renderer: Renderer | None

    def __getitem__(self, indices: Iterable[int]) -> list[S] | InputError:
        try:
            scenes = [self.make(int(index)) for index in indices]
            return self.renderer.fill(scenes) if self.renderer else scenes
        except InputError as error:  # a DataLoader would wrap it in a traceback
            return error
