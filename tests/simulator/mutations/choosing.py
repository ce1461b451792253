"""All the mutations, and whether each still fits the code."""

import ast
import re
from pathlib import Path

from tests.simulator.mutations import data, keeping, nodes, training

ROOT = Path(__file__).parents[3]
MUTATIONS = [*training.MUTATIONS, *keeping.MUTATIONS, *nodes.MUTATIONS, *data.MUTATIONS]


def chosen(words):
    """The mutations that have one of `words` in their rule or their file; with none, all."""
    return [
        mutation
        for mutation in MUTATIONS
        if not words or any(word in mutation.rule or word in mutation.file for word in words)
    ]


def misfit(mutation):
    """Why a mutation no longer fits the code or the tests, or None if it does."""
    path = ROOT / "elasticdl" / mutation.file
    if not path.is_file():
        return f"there is no file {mutation.file}"
    source = path.read_text()
    if (count := source.count(mutation.old)) != 1:
        return f"{mutation.old!r} occurs {count} times in {mutation.file}"
    try:
        mutant = ast.parse(source.replace(mutation.old, mutation.new))
        compile(mutant, mutation.file, "exec")
    except SyntaxError as error:
        return f"the mutant does not compile: {error}"
    if ast.dump(mutant) == ast.dump(ast.parse(source)):
        return "it changes nothing"
    file, _, name = mutation.tests.partition("::")
    tests = ROOT / file
    if not tests.is_file() or not re.search(
        rf"^def {name or 'test_.*'}\(", tests.read_text(), re.M
    ):
        return f"there is no test {mutation.tests}"
    return None
