"""Whole runs, through the command line."""

import json
import os
import re
import shutil
import signal

import filelock
import pytest
import safetensors.torch
import tomlkit
import torch
from commands import python
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastfill.models.file import load_model
from fastfill.train import fit
from fastfill.train.checkpoint import read_record
from fastfill.train.trainer import Trainer
from fastfill.train.validation import FillValidation

LIGHT = {"ablation": "adversarial"}


@pytest.fixture(scope="module")
def command(tiny, labelled, tmp_path_factory):
    def command(out, *options, dataset=labelled, **changes):
        config = tmp_path_factory.mktemp("config") / "run.toml"
        config.write_text(tomlkit.dumps(tiny(**changes)), "utf-8")
        return list(map(str, ["train", dataset, "-o", out, "--device", "cpu", "--config", config, *options]))

    return command


@pytest.fixture
def train(command, cli):
    """Run the command, check its exit status and return its stderr."""
    return lambda *arguments, status=0, **changes: cli("", *command(*arguments, **changes), status=status)


@pytest.fixture(scope="module")
def finished(tiny, labelled, tmp_path_factory):
    """Returns an uninterrupted run of `fit`, made on first use so that it has the tests' single thread."""
    out = tmp_path_factory.mktemp("finished") / "run"
    return lambda: out if out.exists() else fit(labelled, out, tiny(), device="cpu").model.parent


def log(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def state(run):
    return safetensors.torch.load((run / "checkpoint.safetensors").read_bytes())


def assert_same_run(run, expected):
    torch.testing.assert_close(state(run), state(expected), atol=0, rtol=0)
    for name in ("model.safetensors", "best.safetensors"):
        assert (run / name).read_bytes() == (expected / name).read_bytes()
    found, wanted = ([(x["images"], x.get("generator/total")) for x in log(each)] for each in (run, expected))
    assert found == wanted
    assert not list(run.rglob("*.partial"))


def after_step(monkeypatch, images, action):
    step = Trainer.step

    def stepping(trainer, *arguments):
        step(trainer, *arguments)
        if trainer.images == images:
            action(trainer)

    monkeypatch.setattr(Trainer, "step", stepping)


def test_a_run_writes_its_model_logs_and_samples(finished):
    run = finished()
    model, tensors = load_model(run / "model.safetensors"), state(run)
    assert all(torch.equal(weight, tensors[f"ema.{name}"]) for name, weight in model.state_dict().items())
    steps = [line for line in log(run) if "generator/total" in line]
    assert [line["images"] for line in steps] == [4, 8, 12, 16]
    assert all(x["images_per_second"] > 0 and 0 < x["data_wait"] < 1 and x["ms_per_step/backward"] > 0 for x in steps)
    distances = {line["images"]: line["validation/distance"] for line in log(run) if "validation/distance" in line}
    assert read_record(run / "checkpoint.safetensors").best_images == min(distances, key=distances.get)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [x.value for x in board.Scalars("generator/total")] == pytest.approx([x["generator/total"] for x in steps])
    with Image.open(run / "samples" / "000000016.jpg") as grid:
        assert grid.size == (8 * 32, 3 * 32)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_run_killed_while_it_saves_ends_bit_identical(command, train, finished, tmp_path):
    script = """
import os, signal, fastfill.cli
fsync, checkpoints = os.fsync, []
def dying(file):
    if b"fastfill-checkpoint" in os.pread(file, 200, 0) and (checkpoints.append(file) or len(checkpoints) == 2):
        os.ftruncate(file, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(file)
os.fsync = dying
fastfill.cli.main()
"""
    python("-c", script, *command(tmp_path), status=-signal.SIGKILL)
    assert list(tmp_path.glob(".*.partial")) and log(tmp_path)[-1]["images"] == 16
    assert "at 8 images" in train(tmp_path).partition("resuming")[2].splitlines()[0]
    assert_same_run(tmp_path, finished())


def test_a_run_stopped_by_a_full_disk_ends_bit_identical(train, finished, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    limits, size = resource.getrlimit(resource.RLIMIT_FSIZE), (finished() / "checkpoint.safetensors").stat().st_size
    after_step(monkeypatch, 12, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1000, limits[1])))
    try:
        said = train(tmp_path, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    monkeypatch.undo()
    assert said.splitlines()[-1].endswith("make room, and the same command resumes")
    with (tmp_path / "log.jsonl").open("a") as file:
        file.write('{"images": 1')
    assert "resuming" in train(tmp_path)
    assert_same_run(tmp_path, finished())


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_ctrl_c_saves_and_stops_though_it_reaches_the_workers_too(train, finished, tmp_path, monkeypatch):
    def interrupt(_):
        for process in (*(worker.pid for worker in torch.multiprocessing.active_children()), os.getpid()):
            os.kill(process, signal.SIGINT)

    after_step(monkeypatch, 4, interrupt)
    assert "stopped at 4 images" in train(tmp_path, status=130, data={"workers": 1})
    monkeypatch.undo()  # `finished` may have its run yet to make
    train(tmp_path)
    assert_same_run(tmp_path, finished())


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_to_the_process_group_saves_while_the_workers_start(command, train, finished, tmp_path):
    script = """
import os, signal, fastfill.cli
os.register_at_fork(after_in_child=lambda: os.killpg(0, signal.SIGTERM))
fastfill.cli.main()
"""
    start = "import multiprocessing; multiprocessing.set_start_method('fork')"
    python("-c", start + script, *command(tmp_path, data={"workers": 2}), status=130, start_new_session=True)
    assert "at 4 images" in train(tmp_path).partition("resuming")[2].splitlines()[0]
    assert_same_run(tmp_path, finished())


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_during_a_validation_saves_before_it_ends(train, tmp_path, monkeypatch):
    scores, saved = FillValidation.scores, []

    def signalled(*arguments):
        signal.raise_signal(signal.SIGTERM)
        result = scores(*arguments)
        saved.append(read_record(tmp_path / "checkpoint.safetensors").images)
        return result

    monkeypatch.setattr(FillValidation, "scores", signalled)
    train(tmp_path, status=130, **LIGHT)
    assert saved == [8] and read_record(tmp_path / "checkpoint.safetensors").best_images == 8


def test_two_processes_train_like_one(command, train, tmp_path):
    options = "--batch", 16, "--micro-batch", 4, "--images", 32, "--save-every", 32
    done = python("-m", "fastfill", *command(tmp_path / "two", *options), ranks=2)
    assert done.stderr.count("batch 16 = 2 x 2 x 4") == 1
    assert "DistributedDataParallel" not in done.stderr and "Grad strides" not in done.stderr
    train(tmp_path / "one", *options)
    for two, one in zip(log(tmp_path / "two"), log(tmp_path / "one"), strict=True):
        for name in (name for name in one if "/" in name and not name.startswith("ms_")):
            assert two[name] == pytest.approx(one[name], rel=2e-3, abs=1e-5), name
    # Adam's first moments hold the gradients, which weights, moving by their sign, would hide.
    two, one = (
        torch.cat([x.flatten() for name, x in sorted(state(tmp_path / run).items()) if name.endswith("exp_avg")])
        for run in ("two", "one")
    )
    assert (two - one).norm() < 0.01 * one.norm()


def test_a_changed_run_is_refused_and_a_longer_one_goes_on(train, finished, photos, tmp_path):
    run = shutil.copytree(finished(), tmp_path / "run")
    said = train(run, "--batch", 2, optimizer={"rate": 0.5}, status=1)
    assert "batch was 4 and is now 2; optimizer.rate was 0.008 and is now 0.5" in said
    assert "dataset was '6 photos" in train(run, dataset=photos, status=1)
    assert "the run is complete; raise --images or --minutes" in train(run)
    assert_same_run(run, finished())
    assert re.search(r"100% +20 images .* images/s .* loss", train(run, "--images", 20, "--micro-batch", 2))
    assert log(run)[-1]["images"] == 20


def test_fine_tuning_starts_from_the_run_and_names_what_does_not_fit(train, finished, tmp_path):
    changes = {"optimizer": {"rate": 0, "discriminator_rate": 0}, "discriminator": {"patch_width": 2}}
    said = train(tmp_path / "a", "--init", finished(), "--batch", 2, "--images", 2, **changes)
    assert said.count("starts untrained") == 1
    assert "the patch discriminator starts untrained; these tensors do not match: head.right" in said
    before, after = state(finished()), state(tmp_path / "a")
    for name in before:
        if name.startswith(("ema.", "discriminators.image.")):
            assert torch.equal(before[name], after[name])
    assert log(tmp_path / "a")[0] == log(finished())[-1] | {"images": 0}
    assert "resuming" in train(tmp_path / "a", "--init", finished(), "--batch", 2, "--images", 4, **changes)
    said = train(tmp_path / "b", "--init", finished() / "best.safetensors", generator={"code": 6}, status=1)
    assert "these tensors do not match: decoder.0.affine.style.weight" in said


def test_fine_tuning_the_bundled_model_at_the_default_rates_keeps_its_quality(tiny, photos, tmp_path):
    settings = {name: value for name, value in tiny().items() if name not in ("generator", "optimizer")}
    assert fit(photos, tmp_path, settings, init="bundled", images=32, batch=8, save_every=32).finished
    bundled, tuned = load_model(), load_model(tmp_path / "model.safetensors")
    assert (tuned.config.size, set(tuned.config.guides)) == (bundled.config.size, set(bundled.config.guides))
    assert 0 < (tuned.stem.weight - bundled.stem.weight).abs().max() < 0.01
    before, after = (line["validation/psnr"] for line in log(tmp_path) if "validation/psnr" in line)
    assert after > before - 0.5


def test_plain_photos_train_without_object_terms_and_a_broken_one_is_skipped(train, photos, tmp_path, caplog):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "3.jpg").write_bytes((folder / "3.jpg").read_bytes()[:900])
    assert "no labels: training without the object terms" in train(tmp_path / "run", "--images", 8, dataset=folder)
    assert not any("object" in name for name in state(tmp_path / "run"))
    assert load_model(tmp_path / "run" / "model.safetensors").config.guides == ("edge", "none")
    assert "3.jpg" in caplog.text and log(tmp_path / "run")[1]["skipped_files"] == 1


@pytest.mark.parametrize(("bias", "cause"), [(50, "hole distance is"), (torch.nan, "not finite")])
def test_divergence_is_flagged_and_the_best_model_kept(train, tmp_path, monkeypatch, bias, cause):
    after_step(monkeypatch, 8, lambda trainer: trainer.generator.decoder[0].to_rgb.bias.data.fill_(bias))
    said = train(tmp_path, "--images", 12, "--save-every", 4, **LIGHT)
    assert cause in said.partition("may have diverged")[2] and "best.safetensors keeps the model" in said
    assert "diverged" in log(tmp_path)[-1] and "NaN" not in (tmp_path / "log.jsonl").read_text()
    assert load_model(tmp_path / "best.safetensors").decoder[0].to_rgb.bias.abs().max() < 1


def test_a_budget_of_minutes_ends_the_run(train, tmp_path):
    train(tmp_path, "--minutes", 1e-6, validation={"images": 0}, **LIGHT)
    assert read_record(tmp_path / "checkpoint.safetensors").images == 4


@pytest.mark.parametrize("name", ["model.safetensors", "log.jsonl", "checkpoint.safetensors"])
def test_files_that_no_run_wrote_are_left_alone(train, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert name in train(tmp_path, status=1)
    assert (tmp_path / name).read_text() == "mine"


def test_a_folder_in_use_or_inside_the_dataset_is_refused(train, labelled, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        assert "another process is training" in train(tmp_path, status=1)
    assert "inside the dataset" in train(labelled / "run", status=1)
