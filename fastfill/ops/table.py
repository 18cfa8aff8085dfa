"""The table that gives each primitive its kernels, so that neither ops nor kernels import the other.

Where it says None, the reference runs. Triton and the CUDA extension are imported when their first kernel is called.
"""

from fastfill.ops import cpu
from fastfill.ops.composite import composite
from fastfill.ops.conv import convolve, demodulation, demodulation_by, upconvolve, weight_grad
from fastfill.ops.conv_centred import convolve_centred
from fastfill.ops.conv_pair import convolve_pair
from fastfill.ops.crop import crop, crop_adjoint, nearest
from fastfill.ops.epilogue import epilogue_grad
from fastfill.ops.fourier import analyse, synthesise
from fastfill.ops.gpu import candidates as gpu
from fastfill.ops.gpu.choice import Choice
from fastfill.ops.linear import linear
from fastfill.ops.pointwise import gate, join, pixel_dot, pointwise
from fastfill.ops.prefill import prefill
from fastfill.ops.primitive import Kernel, Primitive
from fastfill.ops.upfirdn import upfirdn

_gpu_pointwise = Choice(pointwise, gpu.POINTWISE)  # also runs before and after cuDNN

KERNELS: dict[Primitive, tuple[Kernel | None, Kernel | None]] = {
    pointwise: (cpu.pointwise, _gpu_pointwise),
    epilogue_grad: (cpu.epilogue_grad, Choice(epilogue_grad, gpu.EPILOGUE_GRAD)),
    pixel_dot: (cpu.pixel_dot, Choice(pixel_dot, gpu.PIXEL_DOT)),
    gate: (cpu.gate, None),
    join: (cpu.join, gpu.join),
    upfirdn: (cpu.upfirdn, Choice(upfirdn, gpu.UPFIRDN)),
    convolve: (cpu.convolve, Choice(convolve, gpu.convolve(convolve.reference, _gpu_pointwise))),
    weight_grad: (cpu.weight_grad, Choice(weight_grad, gpu.weight_grad(weight_grad.reference, _gpu_pointwise))),
    upconvolve: (cpu.upconvolve, None),
    convolve_centred: (cpu.convolve_centred, None),
    convolve_pair: (cpu.convolve_pair, None),
    demodulation: (None, Choice(demodulation, gpu.DEMODULATION)),
    demodulation_by: (cpu.demodulation_by, None),
    linear: (cpu.linear, None),
    analyse: (cpu.analyse, None),
    synthesise: (cpu.synthesise, None),
    crop: (cpu.crop, Choice(crop, gpu.CROP)),
    crop_adjoint: (cpu.crop_adjoint, Choice(crop_adjoint, gpu.CROP_ADJOINT)),
    nearest: (cpu.nearest, None),
    prefill: (cpu.prefill, None),
    composite: (cpu.composite, None),
}

for _op, _row in KERNELS.items():
    _op.kernels = {target: kernel for target, kernel in zip(("cpu", "gpu"), _row, strict=True) if kernel}
