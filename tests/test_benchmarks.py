"""The benchmarks run only by hand, so this keeps their imports in step with the package."""

import ast
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.harness.results import Result, Results

ROOT = Path(__file__).parent.parent
FILES = sorted(ROOT.glob("benchmarks/**/*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(ROOT)))
def test_what_it_imports_from_the_project_exists(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("elasticdl", "tests")):
            for alias in node.names:
                assert hasattr(__import__(node.module, fromlist=[alias.name]), alias.name)


@pytest.mark.parametrize("answer", report.ANSWERS, ids=lambda answer: answer[1])
def test_each_answer_on_the_page_is_a_figure_of_its_measure(answer):
    _, name, title = answer
    source = (ROOT / "benchmarks" / "measures" / f"{name}.py").read_text()
    stored = Results.load(report.RESULTS).measures.get(name, Result())
    assert title in source or title in [figure.title for figure in stored.figures]
