"""transformers gives wrong tokens under speculation if the prompt is also given as `inputs_embeds`.

In its first pass, `_assisted_decoding` lets `prepare_inputs_for_generation` put the prompt's embeddings in place of the
prompt and the drafts. It then takes the logits of the prompt's last positions for those of the drafts. No error is
raised. With embeddings and no `input_ids`, an assistant model crashes instead.

Models: `specparity models DIR`.
"""

import torch

from findings._transformers import PROMPT, load, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target = load("dense")
    embedded = {"inputs_embeds": target.get_input_embeddings()(torch.tensor([PROMPT])).detach()}
    return tokens(target, **embedded), tokens(target, **embedded, prompt_lookup_num_tokens=4)


if __name__ == "__main__":
    main(compare)
