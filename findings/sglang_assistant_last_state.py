"""SGLang: with Gemma's assistant, `return_hidden_states: "last"` gives the state of another token, or another request.

The target's prefill keeps the states of all tokens. But `_build_seed_draft_input` marks the batch with
`CaptureHiddenMode.LAST`, so under `--return-hidden-states-mode last` the scheduler expects one row for each request,
and gives request i of the batch row i. That is the answer of a request that ends at its first token. EAGLE marks its
batch `FULL`, and is right.

Models: `specparity models DIR --family gemma4`. It needs a GPU.
"""

from findings._sglang import drafter, generate, nearest, sglang, tokens
from findings.common import main

PROMPTS = [tokens(8, 0), tokens(8, 1)]


def compare() -> tuple[object, object]:
    """Where each request's state lies among the 16 of both prompts."""
    with sglang("target", "--return-hidden-states-mode full") as server:
        replies = [generate(server, prompt, 1, return_hidden_states=True) for prompt in PROMPTS]
    states = [state for reply in replies for state in reply["hidden_states"][0]]
    with sglang("target", f"--return-hidden-states-mode last {drafter('NEXTN', 'mtp')}") as server:
        reply = server.post(
            "/v1/completions", model="target", prompt=PROMPTS, max_tokens=1, return_hidden_states="last"
        )
    came = [choice["hidden_states"] for choice in reply["choices"]]
    return nearest([states[7], states[15]], states), nearest(came, states)


if __name__ == "__main__":
    main(compare)
