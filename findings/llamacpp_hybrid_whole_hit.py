"""llama.cpp: on a hybrid model, a prompt that equals what a slot holds ends the server.

To get logits, `update_slots` steps back one token. It looks for a checkpoint only if the slot holds more than the
prompt, so here it asks the recurrent state to drop that token, and `common_context_seq_rm` aborts. It needs no
speculation.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import llama, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    with llama("qwen3_5") as server:
        return tokens(server, n_predict=1), tokens(server, n_predict=1, cache_prompt=True)


if __name__ == "__main__":
    main(compare)
