import gc
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import fastfill
from fastfill.cli.startup import loading


def test_the_collector_rests_while_loading_and_resumes_even_after_an_error():
    with pytest.raises(KeyError), loading():
        kept, resting = [[]], not gc.isenabled()
        raise KeyError
    assert resting
    assert gc.isenabled()
    assert not any(each is kept for each in gc.get_objects())
    gc.unfreeze()


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_a_command_that_loaded_triton_ends_silently():
    script = "from fastfill.cli.startup import loading\nwith loading(): import torch, triton"
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(fastfill.__file__).parents[1], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
