"""llama.cpp: with MTP, a prompt that equals what a slot holds can start from a wrong recurrent state.

A request that stops in a step with rejected drafts leaves a rollback pending. To get logits for a prompt that is wholly
cached, the server rolls back one token more. `llama_memory_recurrent::seq_rm` then overwrites the pending distance, and
does not add to it. The control is the same prompt without the cache.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import MTP, PROMPT, complete, llama, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    cold, warm = [], []
    with llama("qwen3_5", MTP) as server:
        answer = complete(server)["tokens"]
        for end in range(3, 16):
            stop = server.post("/detokenize", tokens=answer[end - 2 : end])["content"]
            held = PROMPT + complete(server, stop=[stop])["tokens"][:-1]
            warm.append(tokens(server, held, n_predict=4, cache_prompt=True))
            cold.append(tokens(server, held, n_predict=4))
    return cold, warm


if __name__ == "__main__":
    main(compare)
