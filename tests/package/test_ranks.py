import json
import subprocess
import sys

import pytest
from commands import ENVIRONMENT, free_port, python

from fastfill.ranks import Ranks, join

SCRIPT = """
import json, os, pathlib
from fastfill.ranks import join
with join("one job") as ranks:
    parts = ranks.gather(list(ranks.split(range(5))))
with join(f"job {ranks.rank}") as alone:
    own = alone.gather(list(alone.split(range(3))))
pathlib.Path(f"{ranks.rank}.json").write_text(json.dumps([parts, own]))
"""
EXPECTED = [[[0, 2, 4], [1, 3]], [[0, 1, 2]]]


def results(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


def srun(script, folder):
    """Two tasks, with the variables that Slurm gives a job step."""
    step = ENVIRONMENT | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": free_port()}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            cwd=folder,
            env=step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    return [(task.communicate(timeout=120)[1], task.returncode) for task in tasks]


def test_torchrun_ranks_divide_one_job_and_do_different_jobs_alone(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    python("script.py", ranks=2, cwd=tmp_path)
    assert results(tmp_path) == [EXPECTED] * 2


def test_slurm_tasks_do_the_same(tmp_path):
    assert [status for _, status in srun(SCRIPT, tmp_path)] == [0, 0]
    assert results(tmp_path) == [EXPECTED] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_no_thread_of_gloo_outlives_the_interpreter(tmp_path):
    names = "[path.read_text() for path in pathlib.Path('/proc/self/task').glob('*/comm')]"
    report = f"lambda: print('gloo threads:', sum('gloo' in name for name in {names}), file=sys.stderr)"
    for said, status in srun(
        f"import atexit, sys\nreport = {report}\natexit.register(report){SCRIPT}report()", tmp_path
    ):
        during, after = (int(line.split()[-1]) for line in said.splitlines() if line.startswith("gloo threads"))
        assert (status, after) == (0, 0) and during > 0


def test_a_rank_that_dies_is_reported_and_not_waited_for(tmp_path):
    (said, status), _ = srun(SCRIPT.replace("    parts =", "    ranks.rank and os._exit(1)\n    parts ="), tmp_path)
    assert status == 1 and "another process of this job has stopped" in said


def test_a_batch_script_without_srun_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    with join("job") as ranks:
        assert ranks == Ranks()


def test_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    assert [Ranks(6, 8, 2).device(name) for name in (None, "cuda", "cpu")] == ["cuda:2", "cuda:2", "cpu"]
    assert Ranks().device(None) is None
