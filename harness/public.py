"""The names of `specparity.harness`. None of these modules imports torch."""

from specparity.engine.constraints import Automaton, Grammar
from specparity.engine.requests import Acceptance, Output, Request, Sampling
from specparity.engine.scenario import Abort, Evict, LoadAdapter, Scenario, Submit, UnloadAdapter, Upkeep, Wait
from specparity.engine.settings import DRAFTERS, TARGETS, Settings
from specparity.harness.checks.asserts.caching import (
    assert_hits_are_whole,
    assert_pool_is_whole,
    assert_repeats_accept_as_many,
)
from specparity.harness.checks.asserts.collapse import assert_drafter_works, assert_no_collapse
from specparity.harness.checks.asserts.exact_sampling import assert_exact_distribution
from specparity.harness.checks.asserts.same import assert_same_speculation, assert_same_tokens
from specparity.harness.checks.asserts.sampling import assert_follows_distribution
from specparity.harness.checks.goldens.matching import assert_matches_golden
from specparity.harness.checks.goldens.store import GOLDENS
from specparity.harness.checks.outputs.acceptance import assert_acceptance_is_the_oracles
from specparity.harness.clients.calls import Call, Refused, Row
from specparity.harness.clients.client import Client, Connection, Passes
from specparity.harness.clients.queries import Answer, Query
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.verdicts import EngineError, Unsupported
from specparity.harness.plugin.cells import each, listed, matrix, pairs
from specparity.harness.plugin.conformance import ClientTests
from specparity.harness.prompts.records import Chat, Message

__all__ = [
    "DRAFTERS",
    "GOLDENS",
    "TARGETS",
    "Abort",
    "Acceptance",
    "Answer",
    "Automaton",
    "Call",
    "Chat",
    "Client",
    "ClientTests",
    "Connection",
    "EngineError",
    "EngineInfo",
    "Evict",
    "Evidence",
    "Feature",
    "Grammar",
    "LoadAdapter",
    "Message",
    "Output",
    "Passes",
    "Query",
    "Refused",
    "Request",
    "Row",
    "Sampling",
    "Scenario",
    "Settings",
    "Submit",
    "UnloadAdapter",
    "Unsupported",
    "Upkeep",
    "Wait",
    "assert_acceptance_is_the_oracles",
    "assert_drafter_works",
    "assert_exact_distribution",
    "assert_follows_distribution",
    "assert_hits_are_whole",
    "assert_matches_golden",
    "assert_no_collapse",
    "assert_pool_is_whole",
    "assert_repeats_accept_as_many",
    "assert_same_speculation",
    "assert_same_tokens",
    "each",
    "listed",
    "matrix",
    "pairs",
]
