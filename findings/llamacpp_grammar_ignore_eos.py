"""llama.cpp: a grammar that ends, together with `ignore_eos`, ends the server.

A finished grammar allows only EOS, which `ignore_eos` bans. `common_sampler_sample` returns one of the forbidden tokens
all the same, `llama_grammar_accept_token` throws on it, and `update_slots` does not catch that. It needs no
speculation. Any reply to the request would do, so the script asks only whether the server still runs.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import llama, tokens
from findings.common import main


def health_afterwards(*, ignore_eos: bool) -> str:
    with llama("llama") as server:
        tokens(server, grammar='root ::= "YES"', ignore_eos=ignore_eos)
        return server.logged("what():") or server.outcome("/health")


def compare() -> tuple[object, object]:
    return health_afterwards(ignore_eos=False), health_afterwards(ignore_eos=True)


if __name__ == "__main__":
    main(compare)
