"""Compiles Triton kernels for a GPU that is not there, and prints what came out as JSON.

    python tests/kernels/compile_triton.py [--all] 80 87 90

The real launchers run, on CPU tensors, so each kernel is specialised exactly as it would be on the GPU. This is a
process of its own because Triton cannot both interpret and compile in one.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastfill.kernels import conv, sums, tiles, weight_grad
from fastfill.kernels.arguments import NO_EPILOGUE, Activation, Geometry

TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32}
SAME = Geometry((8, 8), padding=1)


def image(dtype, channels=32, side=8):
    return torch.zeros(2, channels, side, side, dtype=dtype).contiguous(memory_format=torch.channels_last)


def convolve(tile, modulation, filters, dtype):
    styles = {"none": None, "channel": image(torch.float32, side=1), "spatial": image(dtype)}[modulation]
    conv.convolve(tile, image(dtype), torch.zeros(filters, 32, 3, 3), styles, SAME, 1.0, NO_EPILOGUE)


def gradient(tile, dtype):
    weight_grad.weight_grad(tile, image(dtype), image(dtype), None, None, 3, SAME, 1.0)


def epilogue_grad(channels, dtype):
    sums.epilogue_grad(image(dtype, channels), image(dtype, channels), None, None, Activation(0.2, 1.4, 256.0), True)


def pixel_dot(channels, dtype):
    sums.pixel_dot(image(dtype, channels), image(dtype, channels))


def demodulation(dtype):
    sums.demodulation(image(dtype), image(torch.float32, side=1), 1.0)


def variants(everything):
    """Yield every variant, or a few that between them have each kernel, tile, modulation and type."""
    big, medium, narrow, small = tiles.CONVOLUTION
    if not everything:
        yield "fp16", partial(convolve, big, "channel", 32)
        yield "bf16", partial(convolve, medium, "spatial", 32)
        yield "fp16", partial(convolve, narrow, "none", 3)
        yield "fp32", partial(convolve, small, "none", 32)
        yield from zip(("bf16", "tf32"), (partial(gradient, tile) for tile in tiles.WEIGHT_GRAD), strict=True)
        yield from (
            ("fp16", partial(epilogue_grad, 32)),
            ("bf16", partial(pixel_dot, 3)),
            ("fp32", partial(demodulation)),
        )
        return
    launches = [
        partial(convolve, *v) for v in itertools.product(tiles.CONVOLUTION, ("none", "channel", "spatial"), (32, 3))
    ]
    launches += [partial(gradient, tile) for tile in tiles.WEIGHT_GRAD]
    launches += [partial(launch, channels) for launch in (epilogue_grad, pixel_dot) for channels in (32, 19, 8, 3)]
    yield from itertools.product(TYPES, [*launches, partial(demodulation)])


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        # ptxas sometimes reserves a stack that it never touches, so a stack alone is not yet a spill.
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name]
        code = "" if "STACK:0 " in usage else subprocess.check_output(command, text=True)
    ptx = compiled.asm["ptx"]
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": len(re.findall(r"\b(STL|LDL)\b", code)),
        "shared": compiled.metadata.shared,
        "instructions": [name for name in ("wgmma", "mma.sync", "cp.async.cg") if name in ptx],
    }


def main(arguments):
    launched, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda self, *args, warmup, **kwargs: launched.append(
        run(self, *args, warmup=True, **kwargs)
    )
    for arch in (int(argument) for argument in arguments if argument.isdigit()):
        driver = SimpleNamespace(
            get_current_device=partial(int, arch),
            get_current_stream=lambda device: 0,
            get_current_target=partial(GPUTarget, "cuda", arch, 32),
        )
        triton.runtime.driver.set_active(driver)
        for name, launch in variants("--all" in arguments):
            torch.backends.cudnn.conv.fp32_precision = "ieee" if name == "fp32" else "tf32"
            launch(TYPES[name])
            variant = " ".join(map(str, (name, *launch.args)))
            print(
                json.dumps(
                    {"arch": arch, "kernel": launch.func.__name__, "variant": variant, **describe(launched.pop())}
                ),
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
