"""Which kernels are active, for `fastfill doctor` and the benchmarks."""

import sys

import torch

from fastfill.ops import backend, extensions
from fastfill.ops.gpu import card


def status() -> dict[str, str]:
    """Return the state of each kind of kernel and, for those that are not active, the cause and the fix."""
    cpu = f"{extensions.cpu.active()}, {torch.get_num_threads()} threads" if extensions.cpu else extensions.why_no_cpu
    try:
        extensions.load_cuda()
        cuda = "built"
    except ImportError as error:
        cuda = str(error)
    fix = "pip install triton" if sys.platform == "linux" else "Triton is published only for Linux"
    version = card.triton_version()
    triton = f"Triton {version}" if version else f"missing, so cuDNN and PyTorch run; {fix}"
    report = {"backend": backend.current(), "CPU kernels": cpu, "CUDA kernels": cuda, "Triton kernels": triton}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = card.card_for(torch.device("cuda", index))
        findings = gpu.findings
        if gpu.too_old:
            report[f"cuda:{index} kernels"] = "cuDNN and PyTorch, because fastfill's need compute capability 8.0"
        report[f"cuda:{index} tuning"] = f"{len(findings.rankings)} shapes in {findings.path}; delete it to start again"
        for name, reason in findings.dropped.items():
            state = "dropped" if name in findings.wrong else "has failed before, and each new process tries it"
            report[f"cuda:{index} {name}"] = f"{state}: {reason}"
    return report
