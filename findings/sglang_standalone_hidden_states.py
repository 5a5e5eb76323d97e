"""SGLang: STANDALONE answers `return_hidden_states` with no states.

Its draft model needs none, so `EAGLEWorkerV2._forward_prefill_batch` and `eagle_prepare_for_verify` tell the target to
keep none, whatever the request asks for.

Models: `specparity models DIR`.
"""

from findings._sglang import drafter, generate, sglang, tokens
from findings.common import main


def states(flags: str) -> int:
    with sglang("dense", f"--enable-return-hidden-states {flags}") as server:
        return len(generate(server, tokens(8), 6, return_hidden_states=True).get("hidden_states", []))


def compare() -> tuple[object, object]:
    return states(""), states(drafter("STANDALONE", "draft_model"))


if __name__ == "__main__":
    main(compare)
