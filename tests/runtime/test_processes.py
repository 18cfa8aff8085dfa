"""Models in other processes, and copies of them."""

import copy
import gc
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from fill_helpers import box, noise, small_model
from segmenter_helpers import save_segmenter

import fastfill
from fastfill.inpaint import Inpainter
from fastfill.processes import Lock
from fastfill.runtime import pytorch as runtime
from fastfill.runtime.tensorrt import engine as engines

PHOTO, HOLE = noise(160, 160, 3), box((160, 160), 40, 100, 50, 110)
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.fixture
def files(exported):
    return {"PyTorch": None, "ONNX": exported}


@pytest.fixture
def two_threads():
    before = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(2)
    cv2.setNumThreads(2)
    yield
    torch.set_num_threads(before[0])
    cv2.setNumThreads(before[1])


def in_fork(function):
    """Return the result of `function` in a forked process, which inherits it and so needs no pickle of it."""
    results, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(function()))
    with sender:
        child.start()
    try:
        assert results.poll(60), "the child hangs"
        return results.recv()
    finally:
        child.kill()
        child.join()


@needs_fork
@pytest.mark.parametrize("kind", ["PyTorch", "ONNX"])
def test_a_forked_process_fills_after_the_parent_has(files, two_threads, kind):
    model = fastfill.load(files[kind], "cpu")
    *_, expected = (model.fill(PHOTO, HOLE) for _ in range(4))  # enough for a tape
    cv2.GaussianBlur(noise(1000, 1000), (9, 9), 0)
    gc.collect()  # or the child would collect other tests' bare ONNX Runtime sessions, whose destructors hang there

    def child():
        filled, threads = model.fill(PHOTO, HOLE), (torch.get_num_threads(), cv2.getNumThreads())
        cv2.setNumThreads(1)  # these two wait for the threads of a pool
        del model.runtime
        gc.collect()
        return filled, threads

    filled, threads = in_fork(child)
    assert np.array_equal(filled, expected) and np.array_equal(model.fill(PHOTO, HOLE), expected)
    assert threads == (torch.get_num_threads(), cv2.getNumThreads()) == (2, 2)


@needs_fork
def test_a_fork_while_other_threads_fill(two_threads):
    fill, done = partial(small_model().fill, PHOTO, HOLE), threading.Event()
    expected = fill()

    def keep_filling():
        while not done.is_set():
            assert np.array_equal(fill(), expected)

    with ThreadPoolExecutor(2) as threads:
        busy = [threads.submit(keep_filling) for _ in range(2)]
        try:
            assert all(np.array_equal(in_fork(fill), expected) for _ in range(5))
        finally:
            done.set()
    assert [each.result() for each in busy] == [None, None]


@needs_fork
def test_a_fork_waits_for_a_thread_that_goes_on_to_a_second_lock():
    outer, inner, held, steps = Lock(), Lock(), threading.Event(), []

    def work():
        with outer:
            held.set()
            threading.Event().wait(0.2)
            with inner:
                steps.append("done")

    def child():
        with outer, inner:
            return steps

    threading.Thread(target=work, daemon=True).start()
    held.wait()
    assert in_fork(child) == ["done"]


def test_copies_and_a_spawned_pool_fill_alike(files):
    models = [fastfill.load(file, "cpu") for file in files.values()]
    expected = [model.fill(PHOTO, HOLE) for model in models]
    fill = partial(Inpainter.fill, image=PHOTO, mask=HOLE)
    assert np.array_equal([fill(copy.deepcopy(model)) for model in models], expected)
    with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, (torch.get_num_threads(),)) as pool:
        assert np.array_equal(pool.map_async(fill, models).get(120), expected)
    assert not any(weight.is_shared() for weight in models[0].runtime.generator.parameters())


def test_a_copy_has_weights_of_its_own():
    model = copy.deepcopy(small_model())
    *_, expected = (model.fill(PHOTO, HOLE) for _ in range(4))
    other = copy.deepcopy(model)
    for weight in model.runtime.generator.parameters():
        weight.data.zero_()
    assert np.array_equal(other.fill(PHOTO, HOLE), expected)


def test_an_editor_is_copied_before_and_after_it_opens_its_models(tmp_path):
    editor = fastfill.Editor(small_model(), segmenter=save_segmenter(tmp_path), device="cpu")
    unopened = pickle.loads(pickle.dumps(editor))
    expected = editor.auto(PHOTO, HOLE).fill()
    for other in (unopened, copy.deepcopy(editor), pickle.loads(pickle.dumps(editor))):
        assert other.segmenter is not editor.segmenter
        assert np.array_equal(other.auto(PHOTO, HOLE).fill(), expected)


def test_a_copy_of_an_engine_is_loaded_from_its_serialized_engine(tmp_path, monkeypatch):
    def load(self, path, data, device):
        self.path, self._device, self._engine = path, device, SimpleNamespace(serialize=lambda: memoryview(data))

    monkeypatch.setattr(engines.EngineRuntime, "__init__", load)
    (path := tmp_path / "m.engine").write_bytes(b"engine")
    model = fastfill.load(path, "cuda:1")
    path.unlink()
    other = pickle.loads(pickle.dumps(model)).runtime
    assert (other.path, other._device, other._engine.serialize()) == (path, "cuda:1", b"engine")


def test_after_a_fork_the_default_gpu_gives_way_to_the_cpu_and_a_named_one_is_refused(monkeypatch):
    generator, expected = small_model().runtime.generator, small_model().fill(PHOTO, HOLE)
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "choose_device", lambda _: torch.device("cuda"))
        patch.setattr(runtime, "GraphedGenerator", mock.Mock())
        default, named = (Inpainter(runtime.TorchRuntime(generator, name)) for name in (None, "cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with pytest.warns(RuntimeWarning, match="running on the CPU"):
        assert np.array_equal(default.fill(PHOTO, HOLE), expected)
    with pytest.raises(fastfill.InputError, match="spawn"):
        named.fill(PHOTO, HOLE)
