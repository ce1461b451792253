"""A package imports only from the rows below its own, at every depth: see docs/architecture.md."""

import ast
import graphlib
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# The sub-packages of each package, top row first.
ROWS = {
    "": "cli | client | rehearsal | master worker ps | remote_workers | backends | python | compat"
    " | serving | console | engine monitor redis | weights process | snapshot | jobdir | rpc"
    " | dependencies outputs retrieval streams | job | data | options storage",
    "backends": "kubernetes | local",
    "backends.kubernetes": "client in_cluster | objects",
    "client": "api | submit | jobs options",
    "data": "write | prepare | read | formats",
    "engine": "keras torch | export inputs warm_start",
    "engine.keras": "export | callbacks warm_start step | build | inputs embedding",
    "engine.torch": "export callbacks | metrics build | step optimizing | inputs embedding",
    "master": "scaling status | core",
    "redis": "cluster | store",
    "rpc": "control tensors",
    "streams": "folder kafka",
    "weights": "optimizers | rows",
    "worker": "hangs tasks",
}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "elasticdl").rglob("*.py")
    if "_pb2" not in path.name
}


def imported_names(path):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_between_siblings():
    """Each import, as one between two files or folders of the innermost package that has both."""
    for module, path in FILES.items():
        for name in imported_names(path):
            while name and name not in FILES:
                name = name.rpartition(".")[0]
            pairs = list(zip(module.split("."), name.split("."), strict=False))
            shared = [own for own, _ in itertools.takewhile(lambda pair: len({*pair}) == 1, pairs)]
            if name and len(shared) < len(pairs):
                yield ".".join(shared[1:]), *pairs[len(shared)], f"{module} imports {name}"


def depths_in(package):
    rows = ROWS.get(package, "").split("|")
    return {name: depth for depth, row in enumerate(rows) for name in row.split()}


def test_every_package_beside_another_has_a_row():
    for init in (ROOT / "elasticdl").rglob("__init__.py"):
        package = ".".join(init.parent.relative_to(ROOT / "elasticdl").parts)
        inside = {one.parent.name for one in init.parent.glob("*/__init__.py")}
        if len(inside) > 1 and not package.startswith("python"):  # the original's paths
            assert depths_in(package).keys() == inside, package


def test_packages_import_only_from_lower_rows():
    faults = set()
    for package, own, other, said in imports_between_siblings():
        depths = depths_in(package)
        if {own, other} <= depths.keys() and depths[other] <= depths[own]:
            faults.add(said)
    assert sorted(faults) == []


def test_no_files_or_folders_import_each_other():
    graph, cycles = {}, []
    for package, own, other, _ in imports_between_siblings():
        graph.setdefault(package, {}).setdefault(own, set()).add(other)
    for package, edges in graph.items():
        try:
            graphlib.TopologicalSorter(edges).prepare()
        except graphlib.CycleError as error:
            cycles.append((package, error.args[1]))
    assert cycles == []


@pytest.mark.parametrize(
    ("packages", "allowed"),
    [
        (("tensorflow", "keras"), ("elasticdl.engine.keras.", "elasticdl.compat.")),
        (("torch", "torchmetrics"), ("elasticdl.engine.torch.",)),
    ],
)
def test_only_its_engine_imports_a_framework(packages, allowed):
    importers = {
        module
        for module, path in FILES.items()
        if any(name.partition(".")[0] in packages for name in imported_names(path))
    }
    assert sorted(module for module in importers if not module.startswith(allowed)) == []


@pytest.mark.parametrize(
    "module",
    [
        *("cli.main", "master.__main__", "ps.__main__", "backends.local.supervisor"),
        *("worker.runner", "worker.tasks.executor"),
    ],
)
@pytest.mark.slow
def test_importing_a_role_loads_no_framework(module):
    frameworks = {"tensorflow", "keras", "torch"}
    code = f"import sys, elasticdl.{module}; print({frameworks} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "set()"
