"""The report's parts that set fastfill beside its peers: ops, generators, both on AVX2, and memory."""

import gc
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import peers
import psutil
import torch
import workloads
from report_log import Log, Row, apart, cause, megabytes, race, reset_peak
from workloads import COMPILE, ONNX_RUNTIME, Problem, Work

from fastfill import _cpu
from fastfill.runtime.cpu_replay import RECORDED_CALL

MATRIX = 1024  # the side of the matrix product that gives the arithmetic ceiling


def ceilings(problem: Problem, result: torch.Tensor) -> dict[str, Callable[[], Any]]:
    """Return a matrix product, and a copy that moves as many bytes as the op must. Both write to mapped memory."""
    numbers = sum(x.numel() for x in problem.inputs) + result.numel()
    source, target = torch.ones(2, numbers * (2 if problem.work.backward else 1) // 2)
    a, b, c = torch.ones(3, MATRIX, MATRIX)
    return {"copy": lambda: target.copy_(source)} | (
        {"matmul": lambda: torch.mm(a, b, out=c)} if problem.work.flops else {}
    )


def too_costly(log: Log, work: Work) -> str | None:
    """Return why to skip `work`, judged by the cell of its family nearest in size. A family's first always runs."""
    if work.memory > psutil.virtual_memory().available:
        return "predicted not to fit in memory"
    if related := [row["cost"] for row in log.measured() if row["cost"]["family"] == work.family]:
        near = min(related, key=lambda cost: abs(cost["size"] - work.size))
        predicted = near["loading"] + near["round"] * work.size / near["size"] * (log.args.rounds + 1.5)
        if time.monotonic() + predicted > log.end:
            return "predicted to overrun the budget"
    return None


def compare(log: Log, work: Work, left_out: dict[str, str], bounded: bool) -> Row:
    gc.collect()
    if reason := too_costly(log, work):
        return {"not_run": reason}
    if not log.matches(work.name, log.args.compile):
        left_out = left_out | {COMPILE: "not chosen with --compile"}
    problem, runners, prepared, expected = Problem(work), {}, {}, None
    left_out = {name: reason for name, reason in left_out.items() if name in work.runners}
    for name in (name for name in work.runners if name not in left_out):
        try:
            start = time.perf_counter()
            # A backward run changes its weights, so each starts from a new problem.
            run = (Problem(work) if work.backward else problem).runner(name)
            result = run()
            prepared[name] = time.perf_counter() - start
            expected = result if expected is None else expected
            peers.check(result, expected)
            runners[name] = run
        except Exception as error:
            if name in ("eager", "fastfill"):
                raise
            left_out[name] = cause(error)
    for _ in range(RECORDED_CALL - 1):  # a runtime replays a size that it has seen often enough
        result = runners["fastfill"]()
    peers.check(result, expected)
    bounds = ceilings(problem, expected) if bounded else {}
    times = race(runners | bounds, log.args.rounds, 0 if bounded or log.args.tiny else 3)
    best = {name: min(seconds) for name, seconds in times.items()}
    ours, rival = best["fastfill"], min(runners.keys() - {"fastfill"}, key=best.__getitem__)
    ratios = [theirs / own for theirs, own in zip(times[rival], times["fastfill"], strict=True)]
    row: Row = {
        "seconds": {name: times[name] for name in runners},
        "fastest_peer": rival,
        "ratio": best[rival] / ours,
        "ratio_range": [min(ratios), max(ratios)],
        "over_eager": min(best[name] for name in best if name.startswith("eager")) / ours,
        "left_out": left_out,
        "seconds_to_first_result": prepared,
        "kernels": _cpu.active(),
        "threads": torch.get_num_threads(),
    }
    if bounded:
        floors = {"memory": best["copy"]}
        if work.flops:
            row["matmul_gflops"] = 2 * MATRIX**3 / best["matmul"] / 1e9
            floors["arithmetic"] = work.flops / row["matmul_gflops"] / 1e9
        bound = max(floors, key=floors.__getitem__)
        row |= {"bound": bound, "share_of_ceiling": floors[bound] / ours}
    usual = runners.keys() - {COMPILE}
    loading = sum(max(prepared[name] - best[name], 0) for name in usual)
    one_round = sum(sum(times[name]) / len(times[name]) for name in usual)
    return row | {"cost": {"family": work.family, "size": work.size, "loading": loading, "round": one_round}}


def cells(log: Log, works: list[Work], bounded: bool, left_out: dict[str, str]) -> dict[str, Callable[[], Row]]:
    return {work.name: partial(compare, log, work, left_out, bounded) for work in works}


def ops(log: Log) -> None:
    log.run(cells(log, workloads.operators(log.args.shrink), True, {}))


def generators(log: Log) -> None:
    log.run(cells(log, workloads.generators(log.args.shrink), False, {}))


def avx2(log: Log) -> None:
    """Time one shape of each op, and each preset at batch 1, in a process whose environment holds it to AVX2."""
    held = _cpu.active(), torch.backends.cpu.get_cpu_capability()
    if held != ("avx2", "AVX2"):
        raise RuntimeError(f"fastfill and PyTorch are on {held}, not AVX2")
    left_out = {ONNX_RUNTIME: "it has no setting that holds it to AVX2"}
    if not torch.cpu.get_capabilities().get("avx512_f"):
        left_out.clear()
    firsts = {work.family: work for work in reversed(workloads.operators(log.args.shrink))}
    operators = [firsts[family] for family in dict.fromkeys(work.family for work in workloads.operators())]
    sides = [("compact", 512), ("paper", 256), ("gated", 256), ("paper", 512), ("gated", 512)]
    networks = [workloads.generator(preset, 1, *[side // log.args.shrink] * 2) for preset, side in sides]
    groups = (networks[:2], False), (operators, True), (networks[2:], False)
    log.run({name: cell for works, bounded in groups for name, cell in cells(log, works, bounded, left_out).items()})


def growth(preset: str, side: int, runner: str) -> tuple[float, float]:
    """Return the peak resident megabytes that two forward passes add, and how many of them are packed weights."""
    run = Problem(workloads.generator(preset, 1, side, side)).runner(runner)
    reset_peak()
    before = megabytes("VmRSS")
    for _ in range(2):
        run()
    return megabytes() - before, _cpu.packed_bytes() / 1e6


def memory(log: Log) -> None:
    side = 512 // log.args.shrink

    def measure(preset: str) -> Row:
        (total, packed), (eager, _) = (apart(growth, preset, side, runner) for runner in ("fastfill", "eager"))
        return {"activations_mb": total - packed, "eager_mb": eager, "packed_weights_mb": packed}

    log.run({f"{preset} {side}x{side} batch 1": partial(measure, preset) for preset in workloads.BYTES_PER_PIXEL})
