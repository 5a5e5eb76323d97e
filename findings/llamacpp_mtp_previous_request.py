"""llama.cpp: the MTP head starts each prompt from the hidden state of the slot's previous request.

The head's first row of a batch takes `pending_h`, the last state that the slot saw. Nothing clears it for a new prompt,
so the first entry of the head's cache comes from another request. No token changes, but the same request gets other
drafts than on a fresh server.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import MTP, PROMPTS, complete, counts, llama
from findings.common import main


def compare() -> tuple[object, object]:
    with llama("qwen3_5", MTP) as server:
        fresh, later = counts(complete(server)), []
        for other in PROMPTS:
            complete(server, other)
            later.append(counts(complete(server)))
    return [fresh] * len(later), later


if __name__ == "__main__":
    main(compare)
