"""Writes the figures of results.json into docs/performance.md. Run it to do only that."""

import importlib.metadata
import os
import platform
import re
import statistics
import textwrap
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks import chart, measures
from benchmarks.harness.contender import ROOT
from benchmarks.harness.results import Figure, Result, Results, Speed

RESULTS = Path(__file__).with_name("results.json")
PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")

_FORMATS = {
    "times": "{:.2f} times",
    "%": "{:.0%}",
    "s": "{:.2f} s",
    "ms": "{:.1f} ms",
    "MB": "{:,.0f} MB",
    "GiB": "{:.2f} GiB",
    "bytes": "{:.0f}",
    "batches": "{:.1f}",
    "batches/s": "{:,.0f} batches/s",
    "cores": "{:.2f} cores",
    "gap": "{:.4f}",
    "count": "{:,.0f}",
}


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    tensorflow, keras = map(importlib.metadata.version, ("tensorflow", "keras"))
    return (
        f"{cores} cores of {names[0] if names else platform.machine()} with {memory:.0f} GiB, "
        f"Python {platform.python_version()}, TensorFlow {tensorflow} and Keras {keras}"
    )


def busy_cores() -> float:
    return sum(psutil.cpu_percent(0.5, percpu=True)) / 100


def method(name: str) -> tuple[str, str]:
    """A measure's title and its method."""
    title, _, text = str(measures.load(name).__doc__).partition("\n\n")
    return title.rstrip("."), " ".join(text.split())


def describe(result: Result) -> str:
    return "\n".join(filter(None, [_figures(result.figures), _details(result), "\n"]))


def write_page(results: Results) -> None:
    taken = {name: results.measures[name] for name in measures.NAMES if name in results.measures}
    by_machine: dict[str, list[str]] = {}
    for name, result in taken.items():
        by_machine.setdefault(result.machine, []).append(f"`{name}`")
    parts = [
        _wrapped(f"Measured on {machine}" + f": {', '.join(names)}" * (len(by_machine) > 1) + ".")
        for machine, names in by_machine.items()
    ]
    if "ctr" in taken:
        CHART.write_text(chart.draw(taken["ctr"].speeds))
        parts.append(f"![Records per second on the ctr workload]({CHART.name})\n")
    if missing := [f"`{name}`" for name in measures.NAMES if name not in taken]:
        parts.append(_wrapped(f"Not measured: {', '.join(missing)}."))
    for name, result in taken.items():
        title, text = method(name)
        cost = f"`python -m benchmarks {name}` takes {result.seconds:.0f} s."
        parts += [f"### {title}\n", _figures(result.figures), _details(result)]
        parts.append(_wrapped(f"{text} {cost}"))
    before, start, rest = PAGE.read_text().partition(
        "<!-- results: python -m benchmarks.report -->"
    )
    _, end, after = rest.partition("<!-- end of results -->")
    PAGE.write_text("\n".join([before + start, "", *filter(None, parts), end + after]))


def _figures(figures: Sequence[Figure]) -> str:
    def row(figure: Figure) -> list[str]:
        show, samples = _FORMATS[figure.unit].format, figure.samples
        sign = "≤" if figure.less_is_better else "≥"
        ends = [show(end).split()[0] for end in (min(samples), max(samples))]
        targets = ["" if t is None else f"{sign} {show(t)}" for t in (figure.floor, figure.goal)]
        spread = " to ".join(ends) if samples[1:] else ""
        return [figure.title, show(figure.median), spread, *targets, _verdict(figure)]

    return _table(["Measure", "Median", "Range", "Floor", "Goal", ""], list(map(row, figures)))


def _verdict(figure: Figure) -> str:
    if figure.floor is None:
        return ""
    if not figure.meets(figure.floor):
        return "**floor missed**"
    return "goal met" if figure.goal is not None and figure.meets(figure.goal) else "floor held"


def _details(result: Result) -> str:
    if result.table:
        return _table(result.table.header, result.table.rows)
    if not result.speeds:
        return ""

    def row(speed: Speed) -> list[str]:
        rates, cpu = speed.records_per_second, statistics.median(speed.cpu_seconds_per_record)
        return [
            speed.name,
            f"{statistics.median(rates):,.0f}",
            f"{min(rates):,.0f} to {max(rates):,.0f}",
            f"{cpu * 1e6:.1f}",
            f"{speed.common_loss:.3f}",
            f"{speed.loss:.3f} at {speed.records:,}",
        ]

    header = ["Contender", "Records/s", "Range", "CPU µs per record"]
    header += [f"Loss at {result.speeds[0].common_records:,} records", "Loss at the end"]
    return _table(header, list(map(row, result.speeds)))


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False) + "\n"


if __name__ == "__main__":
    write_page(Results.load(RESULTS))
