"""Builds the native kernels. If that fails, the install goes on without them and keeps the cause for `doctor`."""

import shutil
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from csrc import compile as native

STEPS = {"fastfill._cpu": native.cpu_steps}


class BuildWithNinja(build_ext):
    def run(self) -> None:
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            log = target.with_name(f"{extension.name.rpartition('.')[2]}.log")
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                built = native.run(STEPS[extension.name](), Path(self.build_temp, extension.name))
            except native.BuildError as error:
                print(f"{extension.name} was not built:\n{error}", file=sys.stderr)
                log.write_text(str(error), encoding="utf-8")
                target.unlink(missing_ok=True)
            else:
                # Replaced rather than rewritten, because a running process may have the old one mapped.
                Path(shutil.copy(built, target.with_suffix(".partial"))).replace(target)
                log.unlink(missing_ok=True)


setup(
    packages=find_packages(include=["fastfill*"]),
    ext_modules=[Extension(name, [], optional=True) for name in STEPS],
    cmdclass={"build_ext": BuildWithNinja},
)
