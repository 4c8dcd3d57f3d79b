"""Random programs give the same traced as plain. TREETRACE_PROGRAMS=20000 runs more of them."""

import os
import random

import programs
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

COUNT = int(os.environ.get("TREETRACE_PROGRAMS", "200"))
BATCH = 10  # Programs for each example, so that hypothesis' own cost stays small.


def test_random_programs_match_plain_python():
    refusals = []

    @settings(
        max_examples=max(1, COUNT // BATCH),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**48))
    def run(seed):
        for index in range(BATCH):
            refusals.append(programs.compare(programs.write(seed * BATCH + index)))

    run()
    reasons = [refusal.reason for refusal in refusals if refusal]
    assert len(reasons) <= 0.05 * len(refusals), reasons[:20]


def test_a_seed_decides_the_program():
    state = random.getstate()
    assert programs.write(1) == programs.write(1) != programs.write(2)
    assert random.getstate() == state


def test_random_programs_with_breaks_match_plain_python():
    assert sum(bool(programs.compare_compiled(seed).breaks) for seed in range(COUNT // 2)) > COUNT // 4
