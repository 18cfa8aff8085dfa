"""The frozen networks through which fills are compared with real images. Images are [N, 3, H, W] in [-1, 1]."""

import math
import pickle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.errors import InputError, require
from fastfill.metrics.config import INCEPTION
from fastfill.models.backbones import IMAGENET, load_backbone


class HubNetwork:
    """Runs a Hugging Face vision model, by id or folder, on images resized to 224 px with ImageNet's normalisation."""

    def __init__(self, name: str, device: torch.device | str) -> None:
        model = load_backbone(name, "feature network")
        model = getattr(model, "vision_model", model)
        if model.main_input_name != "pixel_values":
            raise InputError(f"{name} is not an image network")
        self.name, self.model = name, model.to(device)
        self._mean, self._std = torch.tensor(IMAGENET, device=device).view(2, 3, 1, 1)

    @torch.no_grad()
    def outputs(self, images: Tensor) -> Any:
        """Return the model's whole output."""
        images = F.interpolate(images.to(self._mean), 224, mode="bilinear", antialias=True)
        return self.model(pixel_values=((images + 1) / 2 - self._mean) / self._std)

    def __call__(self, images: Tensor) -> Tensor:
        """Return features [N, D]: the last layer's class token or, where there is none, its spatial mean."""
        hidden = self.outputs(images).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        only_patches = math.isqrt(hidden.shape[1]) ** 2 == hidden.shape[1]
        return hidden.mean(1) if only_patches else hidden[:, 0]


class Inception:
    """Runs the network of published FID, U-IDS and P-IDS figures, with its original resizing, from torch-fidelity."""

    name = INCEPTION
    width = 2048

    def __init__(self, device: torch.device | str) -> None:
        fidelity = require("torch_fidelity", "fid")
        try:
            self.model = fidelity.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"]).to(device)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"cannot get the Inception weights, kept in {torch.hub.get_dir()}: {cause}") from error
        self.device = device

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        return self.model(((images.to(self.device) + 1) * 127.5).round().clamp(0, 255).byte())[0]
