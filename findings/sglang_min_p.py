"""SGLang: speculation ignores `min_p`.

The verifier in `eagle_sample` applies top-k and top-p, and never `min_p`. With `min_p` 1 only the best token is left,
so the answer must be the greedy one. A refusal would be right too.

Models: `specparity models DIR`. It needs a GPU.
"""

from findings._sglang import drafter, generate, request, sglang, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    prompt, sampling = tokens(8), {"temperature": 2, "min_p": 1}
    with sglang("dense", drafter("EAGLE", "sglang/eagle")) as server:
        greedy = generate(server, prompt, 16)["output_ids"]
        if "min_p is not supported" in server.outcome("/generate", **request(prompt, 16, sampling)):
            return "refused", "refused"
        return greedy, generate(server, prompt, 16, sampling)["output_ids"]


if __name__ == "__main__":
    main(compare)
