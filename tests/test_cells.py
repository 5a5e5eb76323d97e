"""The matrix, and the covering arrays behind it."""

from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specparity.engine.errors import InputError
from specparity.harness import DRAFTERS, each, matrix, pairs
from specparity.harness.core.options import Options
from specparity.harness.plugin.cells import cell_id, cover, settable_axes


def ids(mark, **options):
    options = Options(**options)
    return [cell_id(cell) for cell in mark.args[0].cells(options, settable_axes(options))]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(2, 4), min_size=2, max_size=5), st.integers(1, 3))
def test_every_possible_combination_is_covered(sizes, strength):
    axes = {f"axis{n}": range(size) for n, size in enumerate(sizes)}

    def possible(cell):
        return (cell.get("axis0"), cell.get("axis1")) != (1, 1)

    def met(cells):
        return {some for cell in cells for some in combinations(cell.items(), min(strength, len(axes)))}

    everything = filter(possible, (dict(zip(axes, values, strict=True)) for values in product(*axes.values())))
    assert met(cover(axes, strength, possible)) == met(everything)


def test_ids_leave_out_defaults():
    expected = ["default", "page_size=4", "topk=2", "topk=2,page_size=4"]
    assert ids(matrix(topk=[1, 2], page_size=[1, 4])) == expected


def test_impossible_pairs_are_left_out():
    cells = ids(pairs(drafter=DRAFTERS, topk=[1, 4]))
    assert "drafter=mtp,topk=4" in cells and "drafter=pard" in cells and "drafter=pard,topk=4" not in cells


def test_a_setting_may_depend_on_a_later_axis():
    assert ids(matrix(num_draft_tokens=[6], topk=[4])) == ["num_draft_tokens=6,topk=4"]


def test_a_value_that_fits_no_cell_is_refused():
    with pytest.raises(InputError, match="topk=0"):
        ids(matrix(topk=[1, 0]))


def test_full_is_wider():
    mark = each(topk=[1, 2], page_size=[1, 4, 16])
    assert len(ids(mark)) == 3 and len(ids(mark, full=True)) >= 6


def test_axes_that_an_engine_cannot_set_collapse():
    servers = {"engine": "llamacpp", "baseline": "http://127.0.0.1:1", "candidate": "http://127.0.0.1:2"}
    assert ids(matrix(topk=[2, 4], workload=["a", "b"]), **servers) == ["workload=a", "workload=b"]
