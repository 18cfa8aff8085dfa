"""What a released version wrote. tests/stored/checkpoint-1.safetensors is SETTINGS after 4 images, by release 0.1.0."""

import shutil

import safetensors.torch
import torch
from commands import STORED

from fastfill.train import checkpoint, fit, startup

CHECKPOINT = STORED / "checkpoint-1.safetensors"
OFF = dict.fromkeys(("object", "semantic", "semantic_object", "projected"), 0)
SETTINGS = {
    "batch": 2,
    "generator": {"widths": [4, 18], "spectral": [2, 2], "code": 2, "latent": 2, "embedding": 1},
    "data": {"size": 16, "masks": {"comodgan": 1}},
    "loss": {"perceptual": [], **OFF},
    "discriminator": {"width": 2, "max_width": 2, "embedding": 1, "patch_width": 1},
    "optimizer": {"muon": True},
    "validation": {"images": 0},
}


def test_a_checkpoint_of_format_1_opens_whole_and_resumes(photos, tmp_path, monkeypatch):
    shutil.copy(CHECKPOINT, path := tmp_path / "checkpoint.safetensors")

    def load_and_save(source, trainer):
        checkpoint.load_checkpoint(source, trainer)
        checkpoint.save_checkpoint(tmp_path / "again", trainer, checkpoint.read_record(source))

    monkeypatch.setattr(startup, "load_checkpoint", load_and_save)
    assert fit(photos, tmp_path, SETTINGS, images=6, device="cpu").finished
    torch.testing.assert_close(*map(safetensors.torch.load_file, (tmp_path / "again", CHECKPOINT)), rtol=0, atol=0)
    assert checkpoint.read_record(path).images == 6
