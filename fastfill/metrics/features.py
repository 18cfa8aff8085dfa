"""The frozen networks through which fills are compared with photos. Images are [N, 3, H, W] in [-1, 1]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfill.errors import InputError, require

DINO = "facebook/dinov2-small"
INCEPTION = "inception-2015-12-05"


class HubNetwork:
    """A Hugging Face vision model, by name or folder, fed 224 px pictures with ImageNet's normalisation."""

    def __init__(self, name: str, device: torch.device | str) -> None:
        transformers = require("transformers", "train")
        try:
            model = transformers.AutoModel.from_pretrained(name, use_safetensors=True, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the feature network {name}: {str(error).splitlines()[0]}") from error
        model = getattr(model, "vision_model", model)
        if model.main_input_name != "pixel_values":
            raise InputError(f"{name} is not an image network")
        self.name, self.model = name, model.eval().to(device)
        self._mean = torch.tensor([0.485, 0.456, 0.406], device=device).view(3, 1, 1)
        self._std = torch.tensor([0.229, 0.224, 0.225], device=device).view(3, 1, 1)

    @torch.no_grad()
    def outputs(self, images: Tensor) -> Any:
        images = F.interpolate(images.to(self._mean), 224, mode="bilinear", antialias=True)
        return self.model(pixel_values=((images + 1) / 2 - self._mean) / self._std)

    def __call__(self, images: Tensor) -> Tensor:
        """[N, D]: a transformer's class token, or the mean of a convolutional network's last map."""
        hidden = self.outputs(images).last_hidden_state
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))
