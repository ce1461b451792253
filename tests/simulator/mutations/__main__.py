"""Takes each rule of the protocol out of a copy of the source, and sees a test fail."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.simulator.mutations.choosing import ROOT, chosen, misfit
from tests.simulator.mutations.mutation import SEEDS


def first_failure(tree, *tests):
    """The id and the message of the first test that fails in `tree`, or None if all pass."""
    chosen_tests = [*tests, f"--deselect={SEEDS}::test_more_seeds"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-rfEs", *chosen_tests],
        cwd=tree,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "COLUMNS": "400", "CI": "true"},
        capture_output=True,
        text=True,
    )
    failure = re.search(r"^FAILED (.+?)(?: - (.*))?$", run.stdout, re.MULTILINE)
    if run.returncode and not failure:
        sys.exit(f"The tests could not run:\n{run.stdout}{run.stderr}")
    return failure and (failure[1], failure[2] or "")


def catching_test(tree, mutation):
    """The id of the test that fails without the rule, or None if the mutant survives."""
    path, started = tree / "elasticdl" / mutation.file, time.monotonic()
    path.write_text(path.read_text().replace(mutation.old, mutation.new))
    test, message = first_failure(tree, mutation.tests) or (None, "")
    # With its old time stamp, the file's cached bytecode and kernels are valid again.
    shutil.copy2(ROOT / "elasticdl" / mutation.file, path)
    # A mutant that uses a name which has since changed fails for that, and proves nothing.
    is_broken = re.match("NameError|AttributeError: (?!'NoneType')", message)
    word = "BROKEN" if is_broken else "caught" if test else "SURVIVED"
    print(f"{word} ({time.monotonic() - started:.0f} s): {mutation.rule}", flush=True)
    if test:
        print(f"    {test.partition('::')[2]}: {message[:120]}", flush=True)
    return None if is_broken else test


def main(words):
    if not (mutations := chosen(words)):
        sys.exit(f"No mutation has any of {words} in its rule or its file.")
    if misfits := [f"{one.rule}: {reason}" for one in mutations if (reason := misfit(one))]:
        sys.exit("\n".join(misfits))
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        shutil.copy(ROOT / "pyproject.toml", tree)
        for name in ("elasticdl", "tests"):
            # The copy has __pycache__ and keeps time stamps, so Numba need not compile again.
            shutil.copytree(ROOT / name, tree / name)
        caught_by = [catching_test(tree, mutation) for mutation in mutations]
        tests = sorted(set(filter(None, caught_by)))
        if failure := tests and first_failure(tree, *tests):
            sys.exit(f"A test fails even with every rule in place: {failure}")
    print(f"{caught_by.count(None)} of {len(mutations)} mutants were not caught")
    return int(None in caught_by)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulator.mutations", description=__doc__
    )
    parser.add_argument(
        "words", nargs="*", help="only the mutations with one of these in their rule or their file"
    )
    sys.exit(main(parser.parse_args().words))
