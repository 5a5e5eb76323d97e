"""transformers passes over a stop string inside a run of accepted drafts.

`_assisted_decoding` cuts the accepted tokens at an EOS and at the length limit, but asks the other stopping criteria
only after the step's last token. `StopStringCriteria` looks only at the end, so it misses the string, and generation
goes on.

Models: HuggingFaceTB/SmolLM2-135M.
"""

from findings._transformers import load, tokenizer, tokens
from findings.common import main

MODEL = "HuggingFaceTB/SmolLM2-135M"


def compare() -> tuple[object, object]:
    target, words = load(MODEL), tokenizer(MODEL)
    prompt = words.encode("red, green, blue, white. " * 3 + "red,")
    stop = {"stop_strings": [" blue"], "tokenizer": words}
    plain, drafted = tokens(target, prompt, 8, **stop), tokens(target, prompt, 8, **stop, prompt_lookup_num_tokens=4)
    return words.decode(plain), words.decode(drafted)


if __name__ == "__main__":
    main(compare)
