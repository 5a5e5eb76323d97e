"""`CheckedClient` wraps a client, so that each call ends in time with a well-formed answer or an `EngineError`."""

import math
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from numbers import Integral
from pathlib import PurePath
from typing import Any, TypeVar, get_args

from specparity.engine.errors import InputError
from specparity.engine.requests import FinishReason, Output, Tokens
from specparity.engine.trace import Trace
from specparity.harness.clients.calls import Call, Refused, Row, Stalled
from specparity.harness.clients.client import Client, Passes
from specparity.harness.clients.queries import Answer, Query
from specparity.harness.clients.reads import Reads, is_listed
from specparity.harness.clients.threads import OneThread, started, thread_of
from specparity.harness.clients.trace_file import TraceReader
from specparity.harness.clients.web import without_key
from specparity.harness.core.features import EngineInfo
from specparity.harness.core.keys import without_keys
from specparity.harness.core.tolerance import USUAL_PRECISION, precision_named
from specparity.harness.core.verdicts import EngineError, NotExercised, Unsupported
from specparity.harness.prompts import Chat

T = TypeVar("T")
Reply = TypeVar("Reply", Output, Answer)
GRACE_SECONDS = 5
"""Added to each timeout, so that a client with its own deadline reports first, with its better message."""
UPKEEP_TIMEOUTS = 4
"""An upkeep call may consist of this many requests."""
LOAD_SECONDS = 3600
"""The time that a client gets to load its model."""


def open_client(make: Callable[[], Client]) -> Client:
    """Makes a client on a new thread, which stays its own for the calls that must share one."""
    thread = OneThread()
    try:
        client = thread.started(make).result()
    except BaseException:
        thread.end()
        raise
    thread_of(client, thread)
    return client


def close_client(client: Client) -> None:
    """Closes a client. One whose only thread still hangs in an earlier call stays open."""
    thread = thread_of(client)
    try:
        if client.concurrent:
            client.close()
            return
        future = thread.started(client.close)
        if wait([future], GRACE_SECONDS).done or not future.cancel():
            future.result()
    finally:
        thread.end()


class CheckedClient:
    def __init__(self, client: Client, precision: str | None = None, info: EngineInfo | None = None) -> None:
        self.client = client
        self.role = client.connection.role
        self._traces = TraceReader()
        self.stalled = False
        """Set when a call runs out of time, for the owner to clear."""
        self.broke = False
        """Set when a call fails in a way that the death of the engine would explain, for the owner to clear."""
        self.generated = False
        """Set when a request is answered, for the owner to clear."""
        self.commands: dict[str | Query, str] | None = None
        """If the owner sets it: the command of each request, by its id, and of each query. Also of one that broke."""
        found = info or self.while_loading(client.describe)
        self._expect(isinstance(found, EngineInfo), "describe() returned no EngineInfo")
        self.precision_known = bool(precision or found.precision)
        self.info = replace(found, precision=precision_named(precision or found.precision or USUAL_PRECISION))
        self._tokenizer = self.while_loading(client.tokenizer)

    def generate(self, call: Call) -> Output:
        reads = Reads(call)
        output = self._noted(call.request.id, lambda: self._checked(self.client.generate(reads.call), aborted=False))
        if dropped := reads.dropped(output, self.info.eos_tokens):
            kind = NotExercised if any(is_listed(field, self.info) for field in dropped) else Unsupported
            raise kind(f"the client for {self.info.name} does not send the request's {', '.join(dropped)}")
        return output

    def abandon(self, call: Call, after: int) -> Output:
        return self._noted(call.request.id, lambda: self._checked(self.client.abandon(call, after), aborted=True))

    def answer(self, query: Query) -> Answer:
        def checked() -> Answer:
            answer = self.client.answer(query)
            self._expect(answer.choices, "it answered with no choice")
            self._expect(all(isinstance(choice.said, str) for choice in answer.choices), "its text is not text")
            self.generated = True
            return replace(answer, reproduce=answer.reproduce and without_key(answer.reproduce, self.client.connection))

        return self._noted(query, checked)

    def upkeep(self, kind: str) -> None:
        self.run(lambda: self.client.upkeep(kind), weight=UPKEEP_TIMEOUTS)

    def score(self, call: Call, tokens: Sequence[int], positions: Sequence[int]) -> list[Row]:
        def checked() -> list[Row]:
            rows = self.client.score(call, tuple(tokens), tuple(positions), self.info)
            self._expect(len(rows) == len(positions), f"{len(rows)} rows of scores for {len(positions)} positions")
            for row in rows:
                scores = [score for _, score in row]
                self._expect(scores and math.isfinite(max(scores)) and not math.isnan(sum(scores)), "scores of NaN")
            return rows

        return self.run(checked, weight=1 + len(positions))

    def passes(self) -> Passes | None:
        return self.run(self.client.passes)

    def trace(self, ids: Sequence[str]) -> Trace:
        return self.run(lambda: self._traces.read(self.client.trace(ids)))

    def stated(self) -> Mapping[str, Any]:
        return self.run(self.client.stated)

    def acceptance_settings(self) -> Mapping[str, Any]:
        return self.run(self.client.acceptance_settings)

    def encode(self, text: str) -> Tokens:
        return self.run(lambda: self._ids(self._tokenizer.encode(text)))

    def encode_chat(self, chat: Chat) -> Tokens:
        return self.run(lambda: self._ids(self._tokenizer.encode_chat(chat)))

    def decode(self, tokens: Tokens) -> str:
        return self.run(lambda: self._tokenizer.decode(tokens))

    def while_loading(self, work: Callable[[], T]) -> T:
        """Runs `work` with the long timeout, on the client's own thread in case it turns out not to be concurrent."""
        return self._result(thread_of(self.client).started(work), LOAD_SECONDS)

    def run(self, work: Callable[[], T], weight: float = 1) -> T:
        """Runs `work`, which calls the client's code, within `weight` times the timeout."""
        start = started if self.client.concurrent else thread_of(self.client).started
        return self._result(start(work), self.client.connection.timeout * weight)

    def _noted(self, name: str | Query, work: Callable[[], Reply]) -> Reply:
        command = None
        try:
            reply = self.run(work)
            command = reply.reproduce
            return reply
        except EngineError as error:
            command = str(error).partition("\n  request:  ")[2]
            raise
        finally:
            if command and self.commands is not None:
                self.commands[name] = command

    def _result(self, future: Future[T], seconds: float) -> T:
        try:
            if not wait([future], seconds + GRACE_SECONDS).done:
                raise Stalled(f"no answer within {seconds:g} s (--timeout)")
            return future.result()
        except (InputError, Unsupported, NotExercised):
            raise
        except EngineError as error:
            self.broke |= not isinstance(error, Refused)
            raise type(error)(self._blame(str(error))) from None
        except Exception as error:  # a reply of another shape trips the client up in any way
            frames = traceback.extract_tb(error.__traceback__)
            own = getattr(sys.modules.get(type(self.client).__module__), "__file__", None)
            frame = next((frame for frame in reversed(frames) if frame.filename == own), frames[-1])
            cause = f"{type(error).__name__}: {error} ({PurePath(frame.filename).name}, line {frame.lineno})"
            raise EngineError(self._blame(f"its answer makes no sense: {cause}")) from None
        finally:
            if not future.done() or isinstance(future.exception(), Stalled):
                self.stalled = True
                future.cancel()  # if it still waits behind a call that hangs

    def _blame(self, message: str) -> str:
        return without_key(f"{self.role}: {message}", self.client.connection)

    def _checked(self, output: Output, aborted: bool) -> Output:
        if output.reproduce:  # a user's client may print its arguments
            output = replace(output, reproduce=without_keys(output.reproduce, self.client.connection.args))
        again = f"\n  request:  {output.reproduce}" if output.reproduce else ""
        output = replace(output, tokens=self._ids(output.tokens, again))
        self._expect(output.tokens or aborted, f"it answered with no token{again}")
        self._expect(output.finish_reason in get_args(FinishReason), f"finish reason {output.finish_reason!r}{again}")
        self._expect(isinstance(output.text, str | None), f"its text is not text{again}")
        counts = [output.cached_tokens, *((a.accepted, a.drafted) if (a := output.acceptance) else ())]
        self._expect(all(n is None or (type(n) is int and n >= 0) for n in counts), f"counts of {counts}{again}")
        values = [*(output.logprobs or ()), *(value for row in output.top_logprobs or () for _, value in row)]
        self._expect(all(isinstance(value, float | int | None) for value in values), f"a logprob is no float{again}")
        self.generated = True
        return output

    def _ids(self, tokens: Sequence[int], again: str = "") -> Tokens:
        for token in tokens:
            whole = isinstance(token, int | Integral) and not isinstance(token, bool)  # numpy's too
            known = whole and 0 <= token < (self.info.vocab_size or 1 << 63)
            self._expect(known, f"{str(token)[:40]!r} is not a token of its vocabulary{again}")
        return tuple(map(int, tokens))

    @staticmethod
    def _expect(condition: object, message: str) -> None:
        if not condition:
            raise EngineError(message)
