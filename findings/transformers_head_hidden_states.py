"""In transformers, `output_hidden_states` raises AttributeError with MTP and with DFlash.

Their `model_kwargs_overrides` replace the user's `output_hidden_states` by the few layers that the head needs. The
other layers come back as None, and `_split_model_outputs` fails on them.

Models: `specparity models DIR --family glm4_moe`.
"""

from findings._transformers import load, outcome, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target = load("target")
    # transformers looks for the head only at the layer where the public models keep it.
    target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{target.config.num_hidden_layers}\."]
    return tokens(target, use_mtp=True), outcome(target, use_mtp=True, output_hidden_states=True)


if __name__ == "__main__":
    main(compare)
