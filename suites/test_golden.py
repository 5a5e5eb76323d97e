"""The goldens are what the oracle says. `./run golden` rewrites them, and no engine takes part."""

import pytest

from specparity.harness import GOLDENS, matrix


@pytest.mark.filterwarnings("ignore:\\s*Can not relate snapshot")  # the files are named after their workloads
@matrix(golden=GOLDENS)
def test_golden_is_the_oracles(oracle_golden, stored_golden, golden):
    assert oracle_golden(golden) == stored_golden(golden)
