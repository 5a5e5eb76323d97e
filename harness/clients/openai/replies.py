"""What servers put into a completion beyond its text."""

from typing import Any

from specparity.engine.requests import Acceptance, FinishReason
from specparity.harness.clients.queries import Listing as Listing

FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "eos_token": "stop",
    "stop_sequence": "stop",
    "length": "length",
    "abort": "abort",
}


def text_of(choice: dict[str, Any]) -> str:
    text: str = choice["text"] if "text" in choice else choice["message"]["content"] or ""
    return text


def listings(choice: dict[str, Any]) -> list[Listing]:
    """Logprobs, in the layout of completions or in that of chats. A token without a top list has a placeholder."""
    logprobs = choice.get("logprobs") or {}
    if "content" in logprobs:
        entries = logprobs["content"] or ()
        rows = [(e["token"], e["logprob"], [(t["token"], t["logprob"]) for t in e["top_logprobs"]]) for e in entries]
    else:
        tokens = logprobs.get("tokens", ())
        tops = [list((top or {}).items()) for top in logprobs.get("top_logprobs") or [None] * len(tokens)]
        rows = list(zip(tokens, logprobs.get("token_logprobs", ()), tops, strict=True))
    return [(token, logprob if top else None, top) for token, logprob, top in rows]


def acceptance(reply: dict[str, Any], may_hit: bool = False) -> Acceptance | None:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    if (timings := reply.get("timings")) is not None:
        return Acceptance(timings.get("draft_n_accepted", 0), timings.get("draft_n", 0))
    if counts := (reply.get("sglext") or {}).get("spec_tokens_details"):
        each = counts if isinstance(counts, list) else [counts]
        correct, proposed = (sum(one[f"spec_num_{kind}_drafts"] for one in each) for kind in ("correct", "proposed"))
        return Acceptance(correct, proposed)
    # vLLM puts it beside the choices, and TensorRT-LLM into each.
    speculation = (reply.get("metrics") or {}).get("speculative_decoding") or choice.get("speculative_decoding") or {}
    drafted = speculation.get("num_draft_tokens", speculation.get("total_draft_tokens"))
    # vLLM may pad a prefill of one token with drafts and list it as a step. The reply does not say whether it did.
    cached = cached_tokens(reply)
    one_left = usage.get("prompt_tokens") == (cached or 0) + 1 or (may_hit and cached is None)
    if per_step := speculation.get("per_step_accepted"):
        return Acceptance(sum(per_step), drafted, None if one_left and per_step[0] == 0 else tuple(per_step))
    if any(bins := speculation.get("acceptance_histogram") or []):
        accepted = sum(count * steps for count, steps in enumerate(bins))
        return Acceptance(accepted, drafted, histogram=None if one_left and bins[0] else tuple(bins))
    if per_iteration := choice.get("avg_decoded_tokens_per_iter"):
        count = usage["completion_tokens"]
        return Acceptance(max(round(count - count / per_iteration), 0))
    details = usage.get("completion_tokens_details") or {}
    if accepted := details.get("accepted_prediction_tokens"):
        return Acceptance(accepted, accepted + (details.get("rejected_prediction_tokens") or 0))
    return None


def cached_tokens(reply: dict[str, Any]) -> int | None:
    details = (reply.get("usage") or {}).get("prompt_tokens_details") or {}
    count: int | None = details.get("cached_tokens")
    return count
