"""In transformers, `assistant_early_exit` raises IndexError on gpt-oss.

Early exit lowers `config.num_hidden_layers`, which sizes the drafter's cache. `GptOssModel.forward` loops over all its
layers regardless, unlike Llama's, and so asks that cache for a layer that it lacks.

Models: `specparity models DIR --family gpt_oss`.
"""

from findings._transformers import load, outcome, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target = load("target")
    return tokens(target), outcome(target, assistant_early_exit=3)


if __name__ == "__main__":
    main(compare)
