"""Giving each of an engine's stores its pool of pages."""

from specparity.engine.cache.pages import PagePool
from specparity.engine.cache.prefixes import Caches, StateStream, Stream
from specparity.engine.drafters.protocol import Drafter
from specparity.engine.limits import Limits
from specparity.engine.model.storage import KVCache, StateCache, page_slots
from specparity.engine.recorder import Recorder
from specparity.engine.scenario import CacheName
from specparity.engine.settings import Settings
from specparity.engine.target import Target


def build_caches(
    settings: Settings, limits: Limits, target: Target, drafter: Drafter | None, recorder: Recorder
) -> Caches:
    def pool(name: CacheName, store: KVCache | StateCache, page_size: int) -> PagePool:
        def poison(pages: list[int]) -> None:
            if settings.strict:
                store.poison(page_slots(target.runtime.upload(pages), page_size))

        return PagePool(name, page_size, limits.pool_tokens, (limits.seats, limits.positions), poison, recorder)

    streams = [Stream(pool("target", target.cache, settings.page_size))]
    if drafter and drafter.cache:
        streams.append(Stream(pool("draft", drafter.cache, settings.page_size), drafter.shifted))
    if target.states:
        streams.append(StateStream(pool("state", target.states, target.states.interval)))
    return Caches(settings, streams)
