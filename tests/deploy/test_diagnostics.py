import onnxruntime

from fastfill.runtime.tensorrt.library import find_tensorrt


def test_doctor_names_the_runtimes(cli):
    rows = dict(line.split("  ", 1) for line in cli("doctor").out.splitlines())
    assert onnxruntime.__version__ in rows["ONNX Runtime"] and find_tensorrt().name in rows["TensorRT"]
