"""Engines are built wherever TensorRT-RTX is, and run wherever there is also a GPU. Elsewhere a stand-in runs them."""

import contextlib
import ctypes
import dataclasses
import math
import types
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from export_helpers import CONFIGS, arguments, levels_apart, network, small

import fastfill
from fastfill.deploy.onnx.generator import to_onnx
from fastfill.models.config import GENERATORS, GatedConfig
from fastfill.progress import Reporter
from fastfill.runtime.devices import choose_device
from fastfill.runtime.exported import input_shapes
from fastfill.runtime.tensorrt import builder, library
from fastfill.runtime.tensorrt import engine as engines
from fastfill.runtime.tensorrt.library import Label, find_tensorrt

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="running an engine needs a GPU")
ORIN = "Orin (sm_87), 8 SMs, 8 GB"


def narrow(preset):
    if preset == "gated":
        return network(GatedConfig(width=4))
    scales = len(GENERATORS[preset].widths)
    return network(
        dataclasses.replace(GENERATORS[preset], widths=(8,) * scales, spectral=(4,) * scales, code=8, latent=8)
    )


@pytest.mark.parametrize("preset", GENERATORS)
def test_each_preset_builds_in_fp16(preset):
    generator, place = narrow(preset), choose_device(None)
    serialized = builder.build_engine(
        Path(), to_onnx(generator, half=True), builder.BuildOptions(workspace=1024), place
    )
    label = Label.find(serialized)
    assert (label.size, label.multiple) == (generator.config.size, generator.config.multiple)
    if place.type == "cuda":
        inputs = arguments(generator.config, 1, 200, 300)
        assert levels_apart(engines.EngineRuntime(Path(), serialized)(*inputs), generator(*inputs)) < 8


def test_the_command_builds_from_onnx_with_profiles(cli, exported, tmp_path):
    path = tmp_path / "m.engine"
    said = cli("export --profile 64x48 --profile 32 --max-batch 2 --model", exported, "-o", path)
    assert ("is within" if torch.cuda.is_available() else "has not been run") in said
    assert Label.find(path.read_bytes()).library == find_tensorrt().name
    assert "no engine runs" in cli("latency --device cpu --model", path, status=1)


def test_a_build_reports_its_phases_and_prints_nothing(capsys):
    events, model = [], to_onnx(small("gated"), size=(16, 16), batch=1)
    builder.build_engine(Path(), model, builder.BuildOptions(), choose_device(None), events.append)
    assert any(event.task and 0 < event.done <= event.total for event in events)
    assert capsys.readouterr() == ("", "")


def test_a_failed_build_gives_tensorrts_reason():
    model = to_onnx(small("gated"), size=(16, 16), batch=1)
    model.graph.node[5].op_type = "NoSuchOperator"
    with pytest.raises(fastfill.InputError, match=r"cannot read .*(NoSuchOperator|[Pp]lugin)"):
        builder.build_engine(Path(), model, builder.BuildOptions(), choose_device(None))


def test_the_timing_cache_is_kept_and_a_damaged_one_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTFILL_CACHE", str(tmp_path))
    trt = types.SimpleNamespace(rtx=False, name="TensorRT 10.3.0", cause=str)
    settings = mock.create_autospec(find_tensorrt().api.IBuilderConfig, instance=True)
    settings.get_timing_cache.return_value.serialize.return_value = b"timings"
    for accepted in (True, True, False):
        settings.set_timing_cache.return_value = accepted
        with builder._timing_cache(trt, settings, ORIN, Reporter(None)):
            pass
    assert [call.args[0] for call in settings.create_timing_cache.call_args_list] == [b"", b"timings", b"timings", b""]


def exercise(runtime):
    """Run sizes that repeat, change, change profile and need tiles."""
    generator = small("like compact")
    for seed, shape in enumerate([(1, 32, 32)] * 3 + [(2, 40, 64)] * 2 + [(1, 32, 32), (1, 9, 17)]):
        inputs = arguments(generator.config, *shape)
        inputs[3].add_(seed)
        assert levels_apart(runtime(*inputs), generator(*inputs)) < 2
    assert runtime(*arguments(generator.config, 3, 70, 20)).shape == (3, 3, 70, 20)


@needs_gpu
def test_an_engine_runs_on_the_gpu(cli, weights, tmp_path):
    path = tmp_path / "m.engine"
    cli("export --profile 64x48 --profile 32 --max-batch 2 --precision fp32 --model", weights, "-o", path)
    runtime = fastfill.load(path).runtime
    exercise(runtime)
    assert runtime._can_record or find_tensorrt().rtx


class StandIn:
    """An engine and its context, with the real classes' methods. ONNX Runtime runs it on the memory it was given."""

    def __init__(self, api, path, label):
        self.session, self.shapes, self.addresses = onnxruntime.InferenceSession(path), {}, {}
        names = [*(each.name for each in self.session.get_inputs()), "filled"]
        self.bounds = [[(1, 1, 1), most, most] for most in [(2, 32, 32), (2, 48, 64)]]
        self.engine = engine = mock.create_autospec(api.ICudaEngine, instance=True)
        engine.name, engine.num_io_tensors, engine.num_optimization_profiles = str(label), len(names), 2
        engine.get_tensor_name.side_effect = names.__getitem__
        engine.get_tensor_shape.side_effect = {"latent": (-1, CONFIGS["like compact"].latent)}.get
        engine.get_tensor_profile_shape.side_effect = lambda name, index: self.bounds[index]
        self.context = context = mock.create_autospec(api.IExecutionContext, instance=True)
        engine.create_execution_context.return_value, context.active_optimization_profile = context, 0
        context.set_input_shape.side_effect = lambda name, shape: not self.shapes.update({name: shape})
        context.set_tensor_address.side_effect = lambda name, address: not self.addresses.update({name: address})
        context.set_optimization_profile_async.side_effect = self.select
        context.execute_async_v3.side_effect = self.execute

    def select(self, index, stream):
        self.context.active_optimization_profile = index
        self.shapes.clear()
        return True

    def view(self, name, like):
        kind = ctypes.c_uint8 if input_shapes((1, 1, 1), 1)[like][0] == torch.uint8 else ctypes.c_float
        memory = (kind * math.prod(self.shapes[like])).from_address(self.addresses[name])
        return np.ctypeslib.as_array(memory).reshape(self.shapes[like])

    def execute(self, stream):
        assert np.less_equal(self.shapes["mask"], self.bounds[self.context.active_optimization_profile][2]).all()
        self.view("filled", "image")[:] = self.session.run(None, {name: self.view(name, name) for name in self.shapes})[
            0
        ]
        return True


@pytest.fixture
def board(monkeypatch, exported, tmp_path):
    """Pretends to be a Jetson, and returns a function that loads an engine with a given label."""
    api, empty = find_tensorrt().api, torch.empty
    trt = library.TensorRT(mock.Mock(__name__="tensorrt", __version__="10.3.0", ILogger=api.ILogger))
    stream = mock.Mock(cuda_stream=7)
    cuda = types.SimpleNamespace(device=contextlib.nullcontext, stream=contextlib.nullcontext, Stream=lambda: stream)
    pretend = mock.Mock(wraps=torch, cuda=cuda, empty=lambda count, dtype, **_: empty(count, dtype=dtype))
    monkeypatch.setattr(engines, "torch", pretend)
    monkeypatch.setattr(engines, "find_tensorrt", lambda: trt)
    monkeypatch.setattr(engines, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(engines, "gpu_name", lambda _: ORIN)
    monkeypatch.setattr(engines, "Recording", mock.Mock(side_effect=lambda run, *_: run))

    def load(built_by="TensorRT 10.3.0", gpu=ORIN, loads=True):
        label, path = Label(32, 8, 0b10001, built_by, gpu), tmp_path / "my model.engine"
        path.write_bytes(b"\0ftrt" + str(label).encode() + b"\xff")
        stand_in = StandIn(api, exported, label)
        trt.api.Runtime.return_value.deserialize_cuda_engine.return_value = stand_in.engine if loads else None
        return fastfill.load(path).runtime, stand_in

    return load


def test_the_runtime_drives_a_context(board):
    runtime, stand_in = board()
    addresses = {name: buffer.device.data_ptr() for name, buffer in runtime._buffers.items()}
    assert runtime.config.guides == ("none", "edge")
    exercise(runtime)
    assert stand_in.addresses == addresses
    assert engines.Recording.call_count == 3  # the first two sizes, and the tiles'


def test_a_failed_recording_leaves_the_engine_running(board):
    engines.Recording.side_effect = RuntimeError("cannot capture")
    with pytest.warns(RuntimeWarning, match="without CUDA graphs"):
        exercise(board()[0])
    assert engines.Recording.call_count == 1


@pytest.mark.parametrize(
    "other",
    [
        {"gpu": "NVIDIA A100 (sm_80)"},
        {"gpu": "Orin (sm_87), 16 SMs, 64 GB"},
        {"built_by": "TensorRT 11.4.1"},
        {"gpu": library.ANY_RTX, "loads": False},
    ],
)
def test_an_engine_from_elsewhere_names_both_and_the_way_to_rebuild(board, other):
    with pytest.raises(fastfill.InputError) as error:
        board(**other)
    built, here = str(error.value).split("and this is")
    assert next(iter(other.values())) in built and f"TensorRT 10.3.0 on {ORIN}" in here
    assert "fastfill export --model MODEL.onnx -o '" in here and here.endswith("my model.engine'")


def test_a_label_that_gives_only_the_gpus_name_is_still_read(board):
    label = Label.find(b"\0fastfill 1;32;8;17;TensorRT 10.3.0;Orin (sm_87);\xff")
    assert label == Label(32, 8, 17, "TensorRT 10.3.0", "Orin (sm_87)", 1)
    assert board(gpu=label.gpu)[0].config.size == 32


def pretend_gpu(monkeypatch, name, capability, multiprocessors, mebibytes, integrated=False):
    card = types.SimpleNamespace(name=name, major=capability[0], minor=capability[1], is_integrated=integrated)
    card.multi_processor_count, card.total_memory = multiprocessors, mebibytes << 20
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    return torch.device("cuda")


def test_orin_modules_have_different_names(monkeypatch):
    def name(*module):
        return library.gpu_name(pretend_gpu(monkeypatch, "Orin", (8, 7), *module, integrated=True))

    assert name(8, 7620) == name(8, 6480) == ORIN
    assert len({name(*module) for module in [(4, 3600), (8, 7620), (8, 15650), (14, 30700), (16, 62840)]}) == 5


def test_the_longest_label_fits_an_engines_name(monkeypatch):
    gpu = library.gpu_name(pretend_gpu(monkeypatch, "x" * 256, (12, 1), 188, 120_000, integrated=True))
    label = Label(4096, 128, 31, "TensorRT-RTX 1.7.1.116", gpu)
    assert len(str(label)) < 128 and Label.find(str(label).encode()) == label


def test_turing_is_sent_to_full_tensorrt(monkeypatch):
    if not find_tensorrt().rtx:
        pytest.skip("full TensorRT serves Turing")
    device = pretend_gpu(monkeypatch, "NVIDIA GeForce RTX 2080", (7, 5), 46, 8000)
    serialized = str(Label(32, 8, 1, find_tensorrt().name, library.ANY_RTX)).encode()
    for call in (
        lambda: builder.builder_for(device),
        lambda: engines._deserialise(Path(), serialized, find_tensorrt(), device),
    ):
        with pytest.raises(fastfill.InputError, match=r"needs compute capability 8\.0.*RTX 2080.*full TensorRT"):
            call()


def test_a_driver_that_is_too_old_is_named(board, exported, monkeypatch):
    def fail(logger):
        logger.log(logger.Severity.ERROR, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    trt = engines.find_tensorrt()
    trt.api.Runtime.side_effect = trt.api.Builder.side_effect = fail
    monkeypatch.setattr(builder, "builder_for", lambda _: trt)
    model = onnx.load(exported)
    for call in (board, lambda: builder.build_engine(exported, model, builder.BuildOptions(), torch.device("cpu"))):
        with pytest.raises(fastfill.InputError, match=r"does not start \(CUDA init.* 35\).*tensorrt-cu12"):
            call()


def test_each_of_tensorrts_warnings_is_shown_once(caplog):
    logger = library.TensorRT(find_tensorrt().api).logger
    for severity in (logger.Severity.INFO, logger.Severity.WARNING, logger.Severity.WARNING):
        logger.log(severity, f"{severity.name} about\nanother device")
    assert caplog.messages == ["TensorRT warns: WARNING about another device"]
