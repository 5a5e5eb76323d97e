"""What the plugin and the fixtures hand to each other."""

from collections.abc import Callable

import pytest

from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import Ledger

MARK = "specparity_matrix"
"""On a suite's test, with its cells."""
OPTIONS = pytest.StashKey[Options]()
"""On the config, in every process."""
ENVIRONMENT = pytest.StashKey[dict[str, str]]()
"""On the config. It starts empty, and what is put there in any process reaches the report."""
LEDGER = pytest.StashKey[Ledger]()
"""On the item, put there by a fixture."""
NEXT_TURN = pytest.StashKey[Callable[[], None]]()
"""On the config, where servers take turns. It is called before each further round over the deferred cases."""
