"""Ratios for the pytest-benchmark runs in this folder: `pytest bench`, or `pytest bench -k upfirdn2d` while tuning.

Each benchmark has a `runner` parameter. Those that differ only in it form a row, and run one after another in one
process with the same threads. A row's ratio is the best time of the fastest other runner over fastfill's.
"""

import statistics
from collections import defaultdict

import pytest
import torch

from fastfill.ops.status import status

ROWS = defaultdict(lambda: defaultdict(dict))


@pytest.fixture
def timed(benchmark, request):
    """Time a function in a table."""

    def run(table, function):
        parameters = dict(request.node.callspec.params)
        runner, row = parameters.pop("runner"), ", ".join(map(str, parameters.values()))
        benchmark.group = f"{table}: {row}"
        function()
        result = benchmark(function)
        ROWS[table][row][runner] = 1e3 * benchmark.stats.stats.min
        return result

    return run


def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    write(f"\ntorch {torch.__version__}; CPU kernels: {status()['CPU kernels']}; best times in ms")
    for table, rows in ROWS.items():
        runners = list(dict.fromkeys(runner for times in rows.values() for runner in times))
        write(f"\n| {table} | {' | '.join(runners)} | ratio |\n|{'---|' * (len(runners) + 2)}")
        ratios = []
        for row, times in rows.items():
            peers = [time for runner, time in times.items() if runner != "fastfill"]
            if peers and "fastfill" in times:
                ratios.append(min(peers) / times["fastfill"])
                cells = [f"{times[runner]:.4g}" if runner in times else "" for runner in runners]
                write(f"| {row} | {' | '.join(cells)} | {ratios[-1]:.2f} |")
        if ratios:
            write(f"| geometric mean |{' |' * len(runners)} {statistics.geometric_mean(ratios):.2f} |")
