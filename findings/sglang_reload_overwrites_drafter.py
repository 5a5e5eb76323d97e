"""SGLang: `/update_weights_from_disk` loads the target's checkpoint into STANDALONE's draft model too.

`update_weights_from_disk` in `weight_updater.py` gives the request's one `model_path` to every runner. That suits an
MTP head, which lies in the target's checkpoint. But STANDALONE's draft model, here a shallower one of the same width,
gets the target's first layers in place of its own, and the call reports success. It reloads the very weights that are
being served, so the count of accepted drafts should stay.

Models: `specparity models DIR`.
"""

import json
import secrets
import urllib.request

from findings._sglang import drafter, generate, sglang, tokens
from findings.common import SECONDS, Server, main


def accepted(server: Server) -> int:
    return sum(generate(server, tokens(8, seed), 16)["spec_num_correct_drafts"] for seed in range(2))


def compare() -> tuple[object, object]:
    key = secrets.token_hex()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with sglang("dense", f"{drafter('STANDALONE', 'draft_model')} --admin-api-key {key}") as server:
        before = accepted(server)
        update = urllib.request.Request(f"{server.url}/update_weights_from_disk", b'{"model_path": "dense"}', headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(update, timeout=SECONDS) as reply:
            assert json.load(reply)["success"]
        return before, accepted(server)


if __name__ == "__main__":
    main(compare)
