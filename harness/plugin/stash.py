"""What the plugin and the fixtures hand to each other."""

from collections.abc import Callable

import pytest

from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import Ledger

MARK = "specparity_matrix"
"""The pytest mark on a suite's test that holds its cells."""
OPTIONS = pytest.StashKey[Options]()
"""The run's options, on the config of every process."""
ENVIRONMENT = pytest.StashKey[dict[str, str]]()
"""Facts for the report, on the config. What any process puts there reaches the report."""
LEDGER = pytest.StashKey[Ledger]()
"""A case's ledger, on its item."""
NEXT_TURN = pytest.StashKey[Callable[[], None]]()
"""On the config: switches to the next server, before each further round over the deferred cases."""
