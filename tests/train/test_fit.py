"""`fit` from Python: its arguments, its events, and the state that it leaves the process in."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from commands import ENVIRONMENT, free_port, python
from transformers import logging

from fastfill import InputError
from fastfill.models.config import GENERATORS
from fastfill.train import FitResult, fit
from fastfill.train.config import PRESETS, TrainConfig
from fastfill.train.settings import configure, load_settings
from fastfill.train.trainer import Trainer


@pytest.fixture
def quick(tiny):
    return tiny(ablation="adversarial", images=8, validation={"images": 0})


def process_state():
    """The fraction of denormal products that are flushed, which all threads compute a part of, and the rest."""
    flushed = (torch.full((2**18,), 1e-30) * 1e-10).view(torch.int32) == 0
    rest = torch.backends.cudnn.benchmark, logging.get_verbosity(), logging.is_progress_bar_enabled()
    return flushed.float().mean().item(), *rest


def test_it_reports_through_the_callback_alone_and_takes_a_typed_config(quick, photos, tmp_path, capsys):
    events = []
    result = fit(str(photos), str(tmp_path), configure(quick), device="cpu", progress=events.append, images=12)
    assert result == FitResult(True, tmp_path / "model.safetensors", 12) and result.model.exists()
    assert [event.done / event.total for event in events if event.task] == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert events[-1].message == f"wrote {result.model}" and capsys.readouterr() == ("", "")
    assert fit([photos], tmp_path, quick, device="cpu", images=12) == result  # the mapping is the same run


@pytest.mark.parametrize("preset", PRESETS)
def test_a_typed_config_is_taken_whole(preset):
    config = dataclasses.replace(PRESETS[preset], images=5, minutes=2.0)
    assert configure(load_settings(config, {})) == config


def test_a_model_to_fine_tune_replaces_a_typed_configs_architecture(tmp_path):
    config = configure(load_settings(TrainConfig(), {"init": tmp_path}), GENERATORS["compact"])
    assert config == TrainConfig(init=str(tmp_path), generator=GENERATORS["compact"])
    with pytest.raises(InputError, match="`preset` cannot be given"):
        load_settings(config, {"preset": "compact"})


def test_an_unknown_setting_is_refused_before_pytorch_loads():
    script = "import atexit, sys, fastfill; atexit.register(lambda: print('torch' in sys.modules)); "
    done = python("-c", script + "fastfill.train.fit('a', 'b', minuets=1)", status=1)
    assert "did you mean minutes?" in done.stderr and done.stdout.strip() == "False"


def test_process_settings_hold_in_every_thread_and_are_restored_after_an_error(quick, photos, tmp_path, monkeypatch):
    def step(*_):
        during.append(process_state())
        raise torch.OutOfMemoryError

    torch.set_num_threads(2)
    before, during = process_state(), []
    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(InputError, match="out of memory; a smaller `micro_batch`"):
        fit(photos, tmp_path, quick, device="cpu")
    assert during == [(1, True, logging.ERROR, False)]
    assert process_state() == before and before[0] == 0


NESTED = """
import json, sys
from fastfill import InputError
from fastfill.ranks import join
from fastfill.train import fit
from filelock import FileLock

said, arguments = [], (sys.argv[1], "run", json.loads(sys.argv[2]))
with join("outer job") as ranks:
    with FileLock("run/.lock" if ranks.leads else "other.lock"):
        try:
            fit(*arguments, device="cpu")
        except InputError as error:
            refusal = str(error)
    result = fit(*arguments, device="cpu", progress=lambda event: said.append(event.message))
    print(json.dumps([ranks.gather([refusal, result.images, result.model.exists()]), said]))
"""


def test_slurm_tasks_train_together_inside_another_job_and_are_refused_together(quick, photos, tmp_path):
    step = ENVIRONMENT | {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, "-c", NESTED, photos, json.dumps(quick)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    tasks = [subprocess.Popen(command, cwd=tmp_path, env=step | {"SLURM_PROCID": rank}, **pipes) for rank in "01"]
    try:
        outputs = [task.communicate(timeout=300) for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [task.returncode for task in tasks] == [0, 0] and "Traceback" not in str(outputs), outputs
    (results, said), (_, silence) = (json.loads(out) for out, _ in outputs)
    assert results == [["another process is training in run", 8, True]] * 2
    assert "batch 4 = 2 x 1 x 2" in "".join(said) and silence == []
