"""SGLang: DFlash ignores `sampling_seed` from the second token on.

`compute_dflash_sampling_correct_drafts_and_bonus` draws its coins with `torch.rand`, and so does DSpark's verifier.
EAGLE and NGRAM derive theirs from the seed, in `_verify_coins`. This counts the different answers to one seeded request
that is sent four times in turn.

Models: `specparity models DIR --family qwen3`. It needs a GPU.
"""

from findings._sglang import DFLASH, generate, sglang, tokens
from findings.common import main

SAMPLING = {"temperature": 2, "sampling_seed": 1}


def answers(flags: str) -> int:
    with sglang("target", f"--dtype bfloat16 {flags}") as server:
        return len({tuple(generate(server, tokens(8), 12, SAMPLING)["output_ids"]) for _ in range(4)})


def compare() -> tuple[object, object]:
    # Older releases obey a seed only under this flag.
    for flags in ("", "--enable-deterministic-inference"):
        if answers(flags) == 1:
            return 1, answers(f"{flags} {DFLASH}")
    raise RuntimeError("the seed is ignored without speculation too")


if __name__ == "__main__":
    main(compare)
