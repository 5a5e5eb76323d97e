"""A ready-made test of a client, for its author. It judges the client, so point it at an engine without speculation.

class TestMyClient(ClientTests):
    def make_client(self):
        return MyClient(Connection(role="baseline", url="http://127.0.0.1:8000"))
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import pytest

from specparity.engine.requests import Acceptance, Output, Request, Sampling
from specparity.harness.clients.calls import Call, fresh_cache, rows_along
from specparity.harness.clients.client import Client
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.tolerance import FLOORS

if TYPE_CHECKING:
    from specparity.harness.clients.checked import CheckedClient

TEXT = "one two three four five six seven eight one two three four five six seven eight one two"
LENGTH = 8


class ClientTests:
    """pytest tests of a `Client`. Subclass it as `TestMyClient`. Features that `describe` leaves out are skipped."""

    def make_client(self) -> Client:
        """Required: your client, on an engine without speculation."""
        raise NotImplementedError("return your client from make_client")

    def make_speculating_client(self) -> Client | None:
        """Optional: a client on the same engine with a drafter, to verify how it counts accepted drafts."""
        return None

    @pytest.fixture(scope="class")
    @classmethod
    def counts(cls) -> tuple[EngineInfo, list[Acceptance]]:
        """What the speculating engine reports for outputs of 1, 2, ... tokens."""
        from specparity.harness.clients.checked import CheckedClient, close_client

        if (client := cls().make_speculating_client()) is None:
            pytest.skip("make_speculating_client gives no client")
        try:
            engine = CheckedClient(client)
            _needs(engine, Feature.ACCEPTANCE)
            requests = (Request("conformance", engine.encode(TEXT), n, ignore_eos=True) for n in range(1, 3 * LENGTH))
            return engine.info, [engine.generate(Call(request)).acceptance or Acceptance(0) for request in requests]
        finally:
            close_client(client)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls) -> Iterator[CheckedClient]:
        from specparity.harness.clients.checked import (
            CheckedClient,  # Late: collection does without httpx.
            close_client,
            open_client,
        )

        client = open_client(cls().make_client)
        try:
            yield CheckedClient(client)
        finally:
            close_client(client)

    @pytest.fixture
    def call(self, engine: CheckedClient) -> Call:
        return Call(Request("conformance", engine.encode(TEXT), LENGTH))

    @pytest.fixture
    def greedy(self, engine: CheckedClient, call: Call) -> Output:
        return engine.generate(call)

    def test_the_tokenizer_reads_back_what_it_wrote(self, engine: CheckedClient) -> None:
        _same(engine.decode(engine.encode(TEXT)).strip(), TEXT, "the text that was encoded and decoded")
        assert engine.decode(engine.info.eos_tokens) == "", "decode must leave out special tokens"

    def test_an_output_holds_the_new_tokens_only(self, engine: CheckedClient, greedy: Output) -> None:
        _same((len(greedy.tokens), greedy.finish_reason), (LENGTH, "length"), "the count of tokens and the reason")
        if greedy.text is not None:
            _same(greedy.text.strip(), engine.decode(greedy.tokens).strip(), "the text of the tokens")

    def test_greedy_output_repeats(self, engine: CheckedClient, call: Call, greedy: Output) -> None:
        _same(engine.generate(call).tokens, greedy.tokens, "a second output at temperature 0 with cache=None")

    def test_scores_rank_the_greedy_tokens_first(self, engine: CheckedClient, call: Call, greedy: Output) -> None:
        rows = engine.score(call, greedy.tokens, range(len(greedy.tokens)))
        for token, row in zip(greedy.tokens, rows, strict=True):
            scores = dict(row)
            assert token in scores, "row n must hold the scores that token n was chosen from"
            regret = max(scores.values()) - scores[token]
            assert regret <= FLOORS[str(engine.info.precision)].error, f"token {token} is not the best of {row[:4]}"

    def test_logprobs_belong_to_their_tokens(self, engine: CheckedClient, call: Call) -> None:
        _needs(engine, Feature.LOGPROBS)
        output = engine.generate(call.asking(logprobs=2))
        assert output.logprobs and output.top_logprobs, "describe lists LOGPROBS, but none came"
        for token, logprob, top in zip(output.tokens, output.logprobs, output.top_logprobs, strict=True):
            assert logprob is not None and logprob <= 0, f"token {token} has the logprob {logprob}"
            _same(len(top), 2, "the length of a top list")
            _same(dict(top).get(token), pytest.approx(logprob, abs=1e-4), f"the top list's logprob of token {token}")

    def test_a_stop_token_is_the_last_token(self, engine: CheckedClient, call: Call, greedy: Output) -> None:
        _needs(engine, Feature.STOP_TOKENS)
        stop = greedy.tokens[2]
        output = engine.generate(call.asking(stop_tokens=(stop,)))
        up_to_stop = greedy.tokens[: greedy.tokens.index(stop) + 1]
        _same((output.tokens, output.finish_reason), (up_to_stop, "stop"), f"the output that stops at token {stop}")

    def test_a_stop_string_is_in_the_tokens_and_not_in_the_text(
        self, engine: CheckedClient, call: Call, greedy: Output
    ) -> None:
        _needs(engine, Feature.STOP_STRINGS)
        stop = engine.decode(greedy.tokens[:3]).removeprefix(engine.decode(greedy.tokens[:2]))
        output = engine.generate(call.asking(stop_strings=(stop,)))
        _same(output.finish_reason, "stop", f"the finish reason at {stop!r}")
        assert stop not in (output.text or ""), f"the text {output.text!r} must be cut before {stop!r}"
        whole, before_last = engine.decode(output.tokens), engine.decode(output.tokens[:-1])
        assert stop in whole and stop not in before_last, f"the last token of {whole!r} must complete {stop!r}"

    def test_a_seed_decides_the_sample(self, engine: CheckedClient, call: Call) -> None:
        _needs(engine, Feature.SEED)
        calls = [call.asking(sampling=Sampling(temperature=2.0, top_k=20, seed=seed)) for seed in (1, 1, 2, 3, 4)]
        first, again, *others = (engine.generate(each).tokens for each in calls)
        _same(again, first, "a second sample with the same seed")
        assert set(others) != {first}, "four seeds gave the same sample"

    def test_only_a_shared_key_shares_the_cache(self, engine: CheckedClient, call: Call) -> None:
        _needs(engine, Feature.PREFIX_CACHE)
        call, key = call.asking(prompt=call.request.prompt * 8, max_new_tokens=1), fresh_cache()
        hits = [engine.generate(replace(call, cache=cache)).cached_tokens for cache in (key, key, fresh_cache(), None)]
        _same([bool(hit) for hit in hits], [False, True, False, False], "hits with a key, again, another and none")

    def test_an_adapter_is_off_unless_named(self, engine: CheckedClient, call: Call, greedy: Output) -> None:
        _needs(engine, Feature.LORA)
        assert engine.info.adapters, "describe lists LORA, but no adapter"
        engine.generate(replace(call, adapter=engine.info.adapters[0]))
        _same(engine.generate(call).tokens, greedy.tokens, "the base model's output after an adapter's")

    def test_an_aborted_request_leaves_the_engine_serving(
        self, engine: CheckedClient, call: Call, greedy: Output
    ) -> None:
        _needs(engine, Feature.ABORT)
        output = engine.abandon(call.asking(max_new_tokens=8 * LENGTH), 2)
        seen = output.tokens[:2]
        _same((seen, output.finish_reason), (greedy.tokens[: len(seen)], "abort"), "the start of an aborted output")
        _same(engine.generate(call).tokens, greedy.tokens, "the output after an abort")

    def test_acceptance_is_reported_and_is_zero_without_speculation(
        self, engine: CheckedClient, greedy: Output
    ) -> None:
        _needs(engine, Feature.ACCEPTANCE)
        _same(greedy.acceptance and greedy.acceptance.accepted, 0, "the count of accepted drafts")

    def test_logprobs_come_before_or_after_penalties_as_declared(self, engine: CheckedClient, call: Call) -> None:
        _needs(engine, Feature.LOGPROBS)
        _needs(engine, Feature.PENALTIES)
        calls = (call.asking(logprobs=2, sampling=Sampling(repetition_penalty=factor)) for factor in (1.0, 0.3))
        plain, penalized = (engine.generate(one) for one in calls)
        rows = zip(rows_along(plain, penalized.tokens), penalized.top_logprobs or (), strict=False)
        moved = any(
            abs(one[1] - other[1]) > FLOORS[str(engine.info.precision)].error
            for ours, theirs in rows
            for one, other in zip(ours, theirs, strict=True)
        )
        _same(engine.info.logprobs_after_penalties, moved, "EngineInfo.logprobs_after_penalties")

    def test_the_last_step_is_clipped_or_not_as_declared(self, counts: tuple[EngineInfo, list[Acceptance]]) -> None:
        """As the limit grows, a step's drafts are counted all at once, or else one by one."""
        info, reported = counts
        gains = [after.accepted - before.accepted for before, after in pairwise(reported)]
        whole, one_by_one = max(gains) > 1, (1, 1) in pairwise(gains)
        if not (whole or one_by_one):
            pytest.skip("no step accepted two drafts")
        _same(info.clips_last_step, not whole, "EngineInfo.clips_last_step")

    def test_the_first_pass_drafts_or_not_as_declared(self, counts: tuple[EngineInfo, list[Acceptance]]) -> None:
        """An output that ends with a step has a token for each step and each draft, and one from a plain prefill."""
        info, reported = counts
        spare = [
            bins.total() + one.accepted - length
            for length, one in enumerate(reported, 1)
            if (bins := one.steps_by_count)
        ]
        if not spare:
            pytest.skip("the engine lists no steps")
        # An engine that clips may leave a last step without drafts uncounted.
        _same(info.drafts_in_first_pass, (max if info.clips_last_step else min)(spare) >= 0, "drafts_in_first_pass")


def _same(actual: object, expected: object, what: str) -> None:
    """pytest shows no values for an assert outside a test module."""
    assert actual == expected, f"{what}: expected {expected!r}, got {actual!r}"


def _needs(engine: CheckedClient, feature: Feature) -> None:
    if feature not in engine.info.features:
        pytest.skip(f"describe does not list {feature}")
