"""SGLang: without overlap, DFlash and DSpark answer `return_hidden_states` with no states.

`validate_dflash_request` refuses that field only under the overlap scheduler, but both workers set
`logits_output.hidden_states` to None under either. A refusal would be right too.

Models: `specparity models DIR --family qwen3`. It needs a GPU.
"""

from findings._sglang import DFLASH, generate, request, sglang, tokens
from findings.common import main

FLAGS = "--enable-return-hidden-states --disable-overlap-schedule --dtype bfloat16"


def compare() -> tuple[object, object]:
    prompt = tokens(8)
    with sglang("target", FLAGS) as server:
        plain = generate(server, prompt, 6, return_hidden_states=True)
    with sglang("target", f"{FLAGS} {DFLASH}") as server:
        if "does not support" in server.outcome("/generate", **request(prompt, 6, return_hidden_states=True)):
            return "refused", "refused"
        dflash = generate(server, prompt, 6, return_hidden_states=True)
    return len(plain["hidden_states"]), len(dflash.get("hidden_states", []))


if __name__ == "__main__":
    main(compare)
