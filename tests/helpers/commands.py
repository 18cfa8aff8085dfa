"""Running fastfill, or a script that uses it, in processes of its own. The `cli` fixture runs it in this one."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import fastfill

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/stored"
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(Path(fastfill.__file__).parents[1]), str(Path(__file__).parent)]),
    "GLOO_SOCKET_IFNAME": "lo",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as bound:
        return str(bound.getsockname()[1])


def python(*words, ranks=1, status=0, **options):
    """Run Python with `words`, under torchrun if there are several `ranks`, and check its exit status."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port"]
    command = [sys.executable, *([*launcher, free_port()] if ranks > 1 else []), *words]
    options = {"env": ENVIRONMENT, "timeout": 300} | options
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    return done
