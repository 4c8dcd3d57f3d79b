"""Every function of `scenarios/`: a `case_` must match plain Python, and a `refusable_` may be refused."""

import importlib
import pkgutil
import sys

import oracle
import programs
import pytest
import scenarios
import treetrace

SCENARIOS = {
    f"{module.name}:{name}": scenario
    for module in pkgutil.iter_modules(scenarios.__path__)
    for name, scenario in vars(importlib.import_module(f"scenarios.{module.name}")).items()
    if name.startswith(("case_", "refusable_"))
}
# From 3.14 the first test of a `while` is not an instruction of its own, so no case stands for "no rounds".
REFUSED_HERE = ["branches:case_is_leaf_after_a_loop"] if sys.version_info >= (3, 14) else []
if oracle.TORCH < (2, 13):  # Its own `scan` gives a wrong gradient, and its `cond` takes no alias.
    del SCENARIOS["more_field_reports:case_cond_branch_passes_its_operand_through"]
    REFUSED_HERE.append("pytrees:case_scan_gradients_reach_a_captured_weight")


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name):
    oracle.check(SCENARIOS[name], refusable=":refusable_" in name or name in REFUSED_HERE)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_with_the_watch_and_the_compiled_executor(name, warm):
    oracle.check(SCENARIOS[name], refusable=":refusable_" in name or name in REFUSED_HERE)


def test_the_oracle_notices_a_difference():
    answers = iter([[1, {"a": 2.0}], [1, {"a": 2}]])
    with pytest.raises(AssertionError, match="int instead of float"):
        oracle.check(lambda wrap: next(answers))


@pytest.mark.parametrize("name", [name for name in SCENARIOS if ":refusable_" in name])
def test_what_may_be_refused_runs_under_compile(name):
    wraps = (lambda fn: fn), (lambda fn: treetrace.compile(fn, backend="eager"))
    oracle.assert_same(*[oracle.seeded(SCENARIOS[name], wrap) for wrap in wraps])


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_with_every_instruction_stepped(name):
    oracle.assert_same(*[oracle.seeded(SCENARIOS[name], wrap) for wrap in (lambda fn: fn, programs.stepping)])
