"""A baseline made of the candidate itself, for when no server without speculation is up, as with a recording."""

from collections.abc import Sequence
from dataclasses import replace

from specparity.engine.requests import Output, Tokens
from specparity.harness.clients.calls import Call, Row, fresh_cache
from specparity.harness.clients.client import Client
from specparity.harness.clients.threads import thread_of
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.verdicts import Unsupported
from specparity.harness.prompts import Tokenizer


class OneTokenClient(Client):
    """Asks for one token at a time. That token comes from the pass over the prompt, where nothing is drafted."""

    def __init__(self, inner: Client, *, by_equality: bool = False) -> None:
        """With `by_equality`, an engine without logprobs scores its own token as the only right one."""
        super().__init__(replace(inner.connection, role="candidate, one token at a time"))
        self._inner, self._by_equality = inner, by_equality
        thread_of(self, thread_of(inner))
        self.concurrent, self.depth = inner.concurrent, inner.depth
        self.bans_eos, self.real_tokens = inner.bans_eos, inner.real_tokens

    def describe(self) -> EngineInfo:
        return self._inner.describe()

    def tokenizer(self) -> Tokenizer:
        return self._inner.tokenizer()

    def generate(self, call: Call) -> Output:
        request = call.request
        if call.shaped or not request.sampling.greedy or request.prompt_logprobs:
            raise Unsupported("this request cannot be made a token at a time; it needs --baseline URL")
        call = replace(call, cache=call.cache or fresh_cache())
        steps: list[Output] = []
        tokens: Tokens = ()
        stopped = False
        while len(tokens) < request.max_new_tokens and not stopped:
            step = call.asking(prompt=request.prompt + tokens, max_new_tokens=1, stop_strings=())
            steps.append(self._inner.generate(step))
            tokens += steps[-1].tokens
            text = self.tokenizer().decode(tokens) if request.stop_strings else ""
            stopped = steps[-1].finish_reason == "stop" or any(stop in text for stop in request.stop_strings)
        output = Output(tokens, "stop" if stopped else "length", reproduce=steps[-1].reproduce)
        if request.logprobs is None:
            return output
        logprobs = tuple(value for step in steps for value in step.logprobs or (None,))
        tops = tuple(top for step in steps for top in step.top_logprobs or ((),))
        return replace(output, logprobs=logprobs, top_logprobs=tops)

    def score(self, call: Call, tokens: Sequence[int], positions: Sequence[int], info: EngineInfo) -> list[Row]:
        if Feature.LOGPROBS not in info.features and not self._by_equality:
            raise Unsupported(f"{info.name} shows no logprobs for given tokens")
        if type(self._inner).score is Client.score:  # it would generate, and so speculate
            return super().score(call, tokens, positions, info)
        return self._inner.score(call, tokens, positions, info)
