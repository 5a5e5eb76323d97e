"""What near-ties may excuse in an engine's counts, and what they may not."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specparity.engine.settings import TreeShape
from specparity.harness import Acceptance, Request
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.oracle import Oracle, accepted_path, accepted_per_step
from specparity.harness.oracle.acceptance import Continuation, compare
from specparity.harness.oracle.tree import SPARE_NODES, NearTieBuilder, TreeBuilder
from specparity.harness.prompts.tiny import random_prompt

VOCABULARY, NOISE = 12, 0.2
CHAIN, TREE = TreeShape.of(3, 1), TreeShape.of(4, 3, 10)


def grown(tree, shape, width, logprob):
    level = [()]
    for depth in range(shape.num_steps):
        children = []
        for parent in tree.beam(level, width) if depth else level:
            wished = tree.preferred(parent)
            best = sorted(range(VOCABULARY), key=lambda t: (t not in wished, -logprob((*parent, t))))[:width]
            children += tree.branch(parent, best, [logprob((*parent, token)) for token in best], 0.0)
        level = children
    return tree


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1 << 30), st.sampled_from([CHAIN, TREE, TreeShape.of(3, 2, 4)]), st.sampled_from([0.8, 6.0]))
def test_no_error_within_the_noise_leaves_the_bracket(seed, shape, spread):
    def exact(path):
        return -NOISE - spread * Random(f"{seed}{path}").random()

    following = ()
    for depth in range(shape.num_steps):
        ranked = sorted(range(VOCABULARY), key=lambda token: -exact((*following, token)))
        following += (ranked[(seed >> 2 * depth) % 4 // 2],)
    counts = grown(NearTieBuilder(0, 0, following, shape, NOISE), shape, shape.topk + SPARE_NODES, exact).accepted()
    for engine in range(12):

        def error(path, engine=engine):
            return Random(f"{engine}{path}").choice((-0.499, 0.499)) * NOISE * bool(path)

        tree = grown(TreeBuilder(0, 0, None, 0.0), shape, shape.topk, lambda p: exact(p) + error(p) - error(p[:-1]))
        assert len(accepted_path(tree.proposal(shape.num_draft_tokens).tree, following)) in counts


@pytest.fixture(scope="module")
def counted():
    oracle = Oracle(MODELS / "dense")
    prompt, drafter = random_prompt(1002, 5), oracle.drafter("eagle", MODELS / "eagle")
    following = oracle.generate(Request("r", prompt, 30, ignore_eos=True), None)

    def against(shape, change, noise=0.0, uncounted=0):
        reported = change(list(accepted_per_step(drafter, prompt, following, None, shape, 24)))
        one = Continuation(prompt, following[:24], following[24:], reported, uncounted=uncounted)
        return compare(drafter, shape, one, noise, measured=True)

    against.from_root = lambda start: accepted_per_step(
        drafter, prompt + following[:start], following[start:], None, CHAIN, 24 - start
    )
    return against


def by_step(counts):
    return Acceptance(sum(counts), per_step=tuple(counts))


def histogram(counts):
    return Acceptance(sum(counts), histogram=tuple(counts.count(drafts) for drafts in range(5)))


@pytest.mark.parametrize(("shape", "form"), [(CHAIN, by_step), (TREE, histogram)])
def test_steps_are_firm_as_far_as_the_noise_allows(counted, shape, form):
    exact, half, loud = (counted(shape, form, noise) for noise in (0.0, 0.09, 30.0))
    assert not (exact.differences or half.differences or loud.differences)
    assert exact.steps == exact.firm_steps >= half.firm_steps > half.steps / 2 and loud.firm_steps == 0


def test_a_histogram_with_the_right_sums_and_the_wrong_bins_is_wrong(counted):
    def evened(counts):
        counts[counts.index(max(counts))] -= 1
        counts[counts.index(min(counts))] += 1
        return histogram(counts)

    assert not any(one.near_tie for one in counted(TREE, evened, 0.01).differences)
    assert {one.near_tie for one in counted(TREE, evened, 30.0).differences} == {True}


@pytest.mark.parametrize("form", [by_step, histogram])
def test_a_resumed_prefill_may_give_a_token_that_no_step_counts(counted, form):
    def resumed(counts):
        return form([*counts[:2], *counted.from_root(sum(counts[:2]) + 3)])

    assert not counted(CHAIN, resumed, uncounted=1).differences
    assert counted(CHAIN, lambda counts: form([0] * 22), uncounted=1).differences
