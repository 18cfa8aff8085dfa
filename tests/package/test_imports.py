import ast
import graphlib
from pathlib import Path

from commands import python

import fastfill

PACKAGE = Path(fastfill.__file__).parent


def test_no_files_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count too."""
    paths = [*PACKAGE.rglob("*.py"), *PACKAGE.glob("kernels/*.py")]
    files = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }
    graph = {}
    for name, path in files.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported |= {
                    f"{node.module}.{each.name}" if f"{node.module}.{each.name}" in files else node.module
                    for each in node.names
                }
        graph[name] = imported & files.keys()
    graph["fastfill"] = set()  # its public names load on first use
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files) > 100


def test_reading_and_writing_images_needs_no_pytorch():
    modules = [
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in PACKAGE.glob("io/**/[a-z]*.py")
    ]
    assert python("-c", f"import sys, {', '.join(modules)}; print('torch' in sys.modules)").stdout == "False\n"
