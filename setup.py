"""Builds the native kernels. If that fails, the install goes on without them and keeps the cause for `doctor`."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from setuptools import Extension, __version__, find_packages, setup
from setuptools.command.build_ext import build_ext

# pip before 22.3 lets the system's setuptools hide the one that it fetched for the build. One that is too old to read
# pyproject.toml would install a package named UNKNOWN, with no dependencies and no command.
if int(__version__.partition(".")[0]) < 77:
    sys.exit(f"error: the build needs setuptools 77 and got {__version__}; first run: pip install -U pip setuptools")

sys.path.insert(0, str(Path(__file__).parent))
from csrc import compile as native

STEPS: dict[str, Callable[[], list[native.Step]]] = {}
if sys.platform != "win32":
    STEPS["fastfill._cpu"] = native.cpu_steps
if native.cuda_wanted():
    STEPS["fastfill._cuda"] = native.cuda_steps


class BuildWithNinja(build_ext):
    def run(self) -> None:
        for extension in self.extensions:
            built, failure = None, ""
            try:
                built = native.run(STEPS[extension.name](), Path(self.build_temp, extension.name))
            except native.BuildError as error:
                failure = str(error)
                print(f"{extension.name} was not built:\n{failure}", file=sys.stderr)
            # The checkout gets the result too, because Python started there imports it and not the installed package.
            for name in (self.get_ext_fullpath(extension.name), self.get_ext_filename(extension.name)):
                place(built, failure, Path(name))


def place(built: Path | None, failure: str, target: Path) -> None:
    log = target.with_name(f"{target.name.partition('.')[0]}.log")
    target.parent.mkdir(parents=True, exist_ok=True)
    log.unlink(missing_ok=True)
    if built:  # replaced rather than rewritten, because a running process may have the old one mapped
        Path(shutil.copy(built, target.with_suffix(".partial"))).replace(target)
    else:
        target.unlink(missing_ok=True)
        log.write_text(failure, encoding="utf-8")


setup(
    # kernels/ has no __init__.py, which in a checkout would hide the PyPI package of that name.
    packages=[*find_packages(include=["fastfill*"]), "fastfill.kernels"],
    package_dir={"fastfill.kernels": "kernels"},
    setup_requires=[native.PYPI_NVCC] if native.cuda_wanted() and not native.system_nvcc() else [],
    ext_modules=[Extension(name, [], optional=True) for name in STEPS],
    cmdclass={"build_ext": BuildWithNinja},
)
