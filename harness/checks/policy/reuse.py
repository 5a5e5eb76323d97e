"""The prefix cache: a hit is the longest prefix that all caches still hold, and blocks enter by the commit policy.

To *publish* a block is to insert it into the prefix cache. The trace says what is held, so any eviction order passes.
A block is identified by its request's tokens and LoRA adapter, never by the engine's own keys, which may be the bug.
"""

from collections.abc import Iterator

from specparity.engine.requests import Tokens
from specparity.engine.trace import Admitted, Decoded, Evicted, Pages, Prefilled, Published, Settled
from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.core.checkpoints import contents_digest, locate
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase

BlockKey = tuple[bytes, Tokens]
"""A hash of the LoRA adapter's weights, and every token on which the block's contents depend."""


class _Cache:
    """One cache's blocks. A hit needs the `whole_chain` of KV blocks before it, but only the last recurrent state."""

    def __init__(self, size: int, shifted: bool, whole_chain: bool, adapters: dict[str | None, bytes]) -> None:
        self.size, self.shifted, self.whole_chain, self.adapters = size, shifted, whole_chain, adapters
        self.pages: dict[int, BlockKey] = {}
        self.blocks: set[BlockKey] = set()
        self.superseded: set[BlockKey] = set()

    def block(self, story: RequestStory, end: int) -> BlockKey:
        return self.adapters[story.adapter], story.tokens[: end + self.shifted]

    def match(self, story: RequestStory, most: int) -> int:
        match = 0
        for end in range(self.size, most + 1, self.size):
            if self.block(story, end) in self.blocks:
                match = end
            elif self.whole_chain:
                break
        return match


class _Audit:
    """Follows the trace, and keeps its own record of what each cache holds."""

    def __init__(self, run: JudgedRun, names: set[str]) -> None:
        self.run, self.settings = run, run.settings
        page_size, shifted = self.settings.page_size, bool(run.drafter and run.drafter.shifted)
        sources = {story.adapter for story in run.stories.values()}
        adapters = {source: contents_digest(locate(source)) if source else b"" for source in sources}
        possible = {
            "target": _Cache(page_size, False, True, adapters),
            "draft": _Cache(page_size, shifted, True, adapters),
            "state": _Cache(self.settings.state_interval, False, False, adapters),
        }
        self.caches = {name: cache for name, cache in possible.items() if name in names}
        self.prefill_ends: dict[str, int] = {}
        self.publishable: dict[str, int] = {}
        self.due: dict[str, int] = {}
        """For each request that advanced in this step, the position from which its blocks must now be published."""
        self.new_turn: RequestStory | None = None
        """The request whose prefill has just ended, which makes it its conversation's latest turn."""

    def admitted(self, event: Admitted, story: RequestStory) -> Iterator[Finding]:
        end = self.prefill_ends[event.request] = story.prefill_end(event.known)
        self.publishable[event.request] = event.hit
        matches = {name: cache.match(story, end - 1) for name, cache in self.caches.items()}
        expected = 0 if story.request.prompt_logprobs else end - 1
        for cache in self.caches.values():
            expected = cache.match(story, expected)
        evidence = self.run.evidence
        evidence[Evidence.UNEQUAL_MATCHES] += matches.get("draft", matches["target"]) != matches["target"]
        evidence[Evidence.SAVED_STATE_HITS] += "state" in matches and event.hit > 0
        if event.hit != expected:
            more = "a request skipped a prefix that not every cache backs"
            claim = more if event.hit > expected else "a request did not reuse all that the caches back"
            backed = f"{expected} tokens (" + ", ".join(f"{name} backs {n}" for name, n in matches.items()) + ")"
            yield story.finding(Phase.CACHE_REUSE, claim, event.step, expected=backed, actual=f"{event.hit} tokens")
        if event is story.admissions[0].admitted and story.output.cached_tokens != event.hit:
            claim, said = "the reported cache hit is not the real one", str(story.output.cached_tokens)
            yield story.finding(Phase.CACHE_REUSE, claim, event.step, expected=str(event.hit), actual=said)

    def advanced(self, request: str, settled: int) -> None:
        allowed = self.settings.commit_policy == "all_reusable" or settled >= self.prefill_ends[request]
        if allowed and self.settings.prefix_cache:
            self.due.setdefault(request, self.publishable[request])
            self.publishable[request] = settled

    def published(self, event: Published, story: RequestStory) -> Iterator[Finding]:
        cache = self.caches[event.cache]
        cache.pages[event.page] = block = cache.block(story, event.end)
        cache.blocks.add(block)
        if event.end > self.publishable[event.request]:
            claim = f"a {event.cache} block was published before the commit policy allows"
            allowed = f"blocks up to position {self.publishable[event.request]}"
            actual = f"one that ends at {event.end}"
            yield story.finding(Phase.CACHE_REUSE, claim, event.step, expected=allowed, actual=actual)

    def evicted(self, event: Evicted) -> Iterator[Finding]:
        cache = self.caches[event.cache]
        if (block := cache.pages.pop(event.page, None)) is not None:
            cache.blocks.discard(block)
            if event.cause == "superseded":
                cache.superseded.add(block)
        self.run.evidence[Evidence.EVICTIONS] += event.cause == "pressure"
        self.run.evidence[Evidence.SUPERSEDED] += event.cause == "superseded"
        if event.cause == "superseded" and not (block and self.is_outdated(cache, block)):
            yield Finding(Phase.CACHE_REUSE, "a block was superseded that no new turn had outdated", step=event.step)

    def is_outdated(self, cache: _Cache, block: BlockKey) -> bool:
        """Whether `per_conversation` may drop the block: it is from another turn, and not in the new turn's prompt."""
        turn, end = self.new_turn, len(block[1]) - cache.shifted
        if self.settings.commit_policy != "per_conversation" or turn is None or turn.request.conversation is None:
            return False
        turns = (one for one in self.run.stories.values() if one.request.conversation == turn.request.conversation)
        in_prompt = end <= len(turn.request.prompt) and cache.block(turn, end) == block
        return not in_prompt and any(cache.block(other, end) == block for other in turns if other is not turn)

    def settled(self, event: Settled) -> Iterator[Finding]:
        for name, cache in self.caches.items():
            for request, start in self.due.items():
                story = self.run.stories[request]
                for end in range((start // cache.size + 1) * cache.size, self.publishable[request] + 1, cache.size):
                    block = cache.block(story, end)
                    if block not in cache.blocks and block not in cache.superseded:
                        claim = f"a {name} block was not published"
                        yield story.finding(Phase.CACHE_REUSE, claim, event.step, position=end)
                        break
            cache.superseded.clear()
        self.due.clear()


def reuse_is_exact(run: JudgedRun) -> Iterator[Finding]:
    assert run.trace is not None
    audit, stories = _Audit(run, {event.cache for event in run.trace.of(Pages)}), run.stories
    for event in run.trace.events:
        match event:
            case Published():
                yield from audit.published(event, stories[event.request])
            case Decoded():
                audit.new_turn = None
                committed = len(stories[event.request].tokens) - 1
                audit.advanced(event.request, min(event.root + len(event.tokens), committed))
            case Prefilled():
                story = stories[event.request]
                audit.new_turn = story if event.end == len(story.request.prompt) else None
                audit.advanced(event.request, event.end)
            case Admitted():
                yield from audit.admitted(event, stories[event.request])
            case Evicted():
                yield from audit.evicted(event)
            case Settled():
                yield from audit.settled(event)
