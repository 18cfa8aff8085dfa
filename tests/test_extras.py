"""What a user is told to install, from the metadata that setuptools writes for this project."""

import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import tomlkit
from packaging.requirements import Requirement

from fastfill.errors import InputError, install_line, require

ROOT = Path(__file__).parents[1]


def test_an_installed_package_names_the_extras_own_requirements(tmp_path, monkeypatch):
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.prepare_metadata_for_build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    installed = metadata.Distribution.at(next(tmp_path.glob("*.dist-info")))
    monkeypatch.setattr(metadata, "requires", lambda name: installed.requires)
    stated = tomlkit.parse((ROOT / "pyproject.toml").read_text()).unwrap()["project"]["optional-dependencies"]
    for extra in stated.keys() - {"dev", "bench"}:
        wanted = set(map(Requirement, stated[extra]))
        for own in [each for each in wanted if each.name == "fastfill"]:
            wanted = wanted - {own} | {Requirement(text) for inner in own.extras for text in stated[inner]}
        pip, install, *named = shlex.split(install_line(extra))
        assert (pip, install, set(map(Requirement, named))) == ("pip", "install", wanted)


def test_source_that_is_not_installed_points_to_itself(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda name: metadata.distribution("no-such-package"))
    with pytest.raises(InputError, match=r'no_such_module is not installed.*pip install "\.\[onnx\]"'):
        require("no_such_module", "onnx")
