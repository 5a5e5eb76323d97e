"""A case runs on the settings that it asked for, or it has not run."""

from dataclasses import replace

from specparity.engine.settings import OWN_DRAFTER, Settings
from specparity.harness.adapters.client import Client
from specparity.harness.verdicts import NotExercised, Unsupported

_LEFT_TO_THE_ENGINE = ("max_total_tokens", "num_draft_tokens")
"""When a case gives them no value."""
_NEVER_ASSUMED = (
    *("target", "chunk_size", "commit_policy", "warmup", "max_model_len", "max_num_batched_tokens"),
    *("max_total_tokens", "tp", "pp", "dp", "draft_config", "rank_noise"),
)
"""A case that sets one of these is about it, and cannot run on a server that may not have it."""


def took_effect(client: Client, asked: Settings, usual: Settings, axes: frozenset[str]) -> Settings:
    """The engine's own account of its settings. `axes` are those that its command sets, and `usual` the rest."""
    at_issue = (*_NEVER_ASSUMED, "drafter") if asked.drafter == OWN_DRAFTER else _NEVER_ASSUMED
    for name in (name for name in at_issue if name not in axes and name not in client.stated()):
        if getattr(asked, name) not in (getattr(usual, name), getattr(Settings, name)):
            raise Unsupported(f"the case needs a server that is started with flags for {name}")
    for name, stated in client.stated().items():
        wanted = getattr(asked, name)
        if wanted == stated or (None in (wanted, stated) and name in _LEFT_TO_THE_ENGINE):
            continue
        if name in axes:
            raise NotExercised(f"the server was started with {name}={wanted}, and runs with {name}={stated}")
        # Requests keep out of one another's caches by their keys, which needs no flag.
        if wanted not in (getattr(usual, name), getattr(Settings, name)) and name != "prefix_cache":
            raise Unsupported(f"the server runs with {name}={stated}, and no flag sets it to {wanted}")
    found = client.effective(asked)
    return replace(found, prefix_cache=asked.prefix_cache and found.prefix_cache)
