"""The mutation checks of `make soak` still fit the code. Running them is left to that."""

import pytest

from tests.simulator.mutations.choosing import MUTATIONS, chosen, misfit
from tests.simulator.mutations.mutation import Mutation

SOUND = Mutation("a rule", "job/plan.py", "-(-dividend // divisor)", "0", __file__)


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.rule)
def test_a_mutation_applies_once_compiles_and_names_a_real_test(mutation):
    assert misfit(mutation) is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"file": "job/gone.py"}, "there is no file"),
        ({"old": "nothing like this"}, "occurs 0 times"),
        ({"old": "@abstractmethod"}, "times"),
        ({"new": "("}, "does not compile"),
        ({"new": SOUND.old + "  # the same"}, "changes nothing"),
        ({"tests": "tests/test_gone.py"}, "there is no test"),
        ({"tests": f"{__file__}::test_gone"}, "there is no test"),
    ],
)
def test_one_that_no_longer_fits_is_noticed(change, words):
    assert misfit(SOUND) is None
    assert words in misfit(SOUND._replace(**change))


def test_mutations_are_chosen_by_rule_or_by_file():
    assert [one.rule for one in chosen(["lease runs"])] == ["a lease runs out"]
    assert {one.file for one in chosen(["jobdir/l"])} == {"jobdir/leases.py", "jobdir/log.py"}
    assert chosen([]) == MUTATIONS
