"""What a user is told to install, from the metadata that setuptools writes for this project."""

import shlex
import shutil
import sys
from importlib import metadata
from unittest import mock

import pytest
import tomlkit
from commands import ROOT, python
from packaging import markers
from packaging.requirements import Requirement

from fastfill.deploy.diagnostics import _extras
from fastfill.errors import InputError, extras, install_line, require
from fastfill.ops.gpu import card
from fastfill.ops.status import status


@pytest.fixture(scope="module")
def distribution(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metadata")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    build = "from setuptools import build_meta; build_meta.prepare_metadata_for_build_wheel('.')"
    python("-c", build, cwd=folder)
    return metadata.Distribution.at(next(folder.glob("*.dist-info")))


@pytest.fixture
def install_on(distribution, monkeypatch):
    """Pretends that fastfill is installed on a given platform."""

    def pretend(system, machine, release="6.8.0-generic"):
        monkeypatch.setattr(metadata, "requires", lambda name: distribution.requires)
        environment = markers.default_environment()
        environment |= {"sys_platform": system, "platform_machine": machine, "platform_release": release}
        monkeypatch.setattr(markers, "default_environment", lambda: dict(environment))

    return pretend


def test_an_installed_package_names_the_extras_own_requirements(install_on):
    install_on("linux", "x86_64")
    stated = tomlkit.parse((ROOT / "pyproject.toml").read_text()).unwrap()["project"]["optional-dependencies"]
    for extra, wanted in [("serve", stated["serve"]), ("fid", stated["train"] + stated["fid"][1:])]:
        assert shlex.split(install_line(extra)) == ["pip", "install", *wanted]


@pytest.mark.parametrize(
    ("machine", "cuda"),
    [
        (("linux", "x86_64"), 12),
        (("win32", "AMD64"), 12),
        (("linux", "aarch64", "6.8.0-1013-nvidia-64k"), 13),
        (("linux", "aarch64", "5.15.148-tegra"), None),
        (("darwin", "arm64"), None),
    ],
)
def test_each_platform_gets_a_tensorrt_that_runs_on_it(install_on, machine, cuda):
    install_on(*machine)
    names = [Requirement(text).name for text in extras()["tensorrt"] if "tensorrt" in text]
    assert names == ([f"tensorrt-cu{cuda}"] if cuda else [])
    assert not cuda or f"tensorrt-rtx-cu{cuda}-libs" in install_line("rtx")


def test_arm_linux_is_not_asked_for_jpeglib_which_cannot_be_installed_there(distribution):
    (marker,) = (each.marker for each in map(Requirement, distribution.requires) if each.name == "jpeglib")
    assert marker.evaluate({"sys_platform": "linux", "platform_machine": "x86_64"})
    assert not marker.evaluate({"sys_platform": "linux", "platform_machine": "aarch64"})


def test_doctor_advises_nothing_on_windows_that_is_only_for_linux(install_on, monkeypatch):
    install_on("win32", "AMD64")
    monkeypatch.setitem(sys.modules, "fastfill._cuda", None)
    monkeypatch.setattr(card, "triton_version", lambda: None)
    with mock.patch.object(sys, "platform", "win32"):
        report = status()
    assert not any("install" in report[row] for row in ("CUDA kernels", "Triton kernels"))
    assert _extras()["extra dali"] == "not available on this platform"


def test_source_that_is_not_installed_points_to_itself(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda name: metadata.distribution("no-such-package"))
    with pytest.raises(InputError, match=r'no_such_module is not installed.*pip install "\.\[onnx\]"'):
        require("no_such_module", "onnx")
