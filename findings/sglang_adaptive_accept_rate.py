"""SGLang: under `--speculative-adaptive`, a reply's `spec_accept_rate` is wrong, and can exceed 1.

`populate_spec_info` takes the proposed drafts to be the number of steps times `speculative_num_draft_tokens - 1`, with
the value that the server started with. Here the server starts with one draft a step, and uses three for a request that
runs alone. The control always uses three.

Models: `specparity models DIR`.
"""

import json
import tempfile
from pathlib import Path

from findings._sglang import drafter, generate, sglang, tokens
from findings.common import main

STEPS_BY_BATCH_SIZE = {"1": {"candidate_steps": [3]}, "8": {"candidate_steps": [1]}}


def counts(flags: str) -> dict[str, object]:
    with sglang("dense", flags) as server:
        reply = generate(server, tokens(8), 16)
    return {name: reply[f"spec_{name}"] for name in ("correct_drafts_histogram", "num_proposed_drafts", "accept_rate")}


def compare() -> tuple[object, object]:
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        Path(file.name).write_text(json.dumps(STEPS_BY_BATCH_SIZE), encoding="utf-8")
        adaptive = f"--speculative-adaptive --speculative-adaptive-config {file.name}"
        fixed = counts(drafter("EAGLE", "sglang/eagle"))
        return fixed, counts(f"{drafter('EAGLE', 'sglang/eagle', steps=1, nodes=2)} {adaptive}")


if __name__ == "__main__":
    main(compare)
