"""The attention kernel equals the oracle over poisoned, scattered pages, and is bit-identical if it claims to be."""

from specparity.harness import Feature, pairs


@pairs(
    rows=["decode", "chain", "tree", "prefill", "block", "sparse"],
    page_size=[1, 16],
    window=[None, 12],
    padding=[0, 3],
    graphs=[False, True],
)
def test_attention_matches_the_oracle(assert_attention, needs, settings, rows, window, padding):
    needs(Feature.TRACE)
    assert_attention(settings, rows, window, padding)
