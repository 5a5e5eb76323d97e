"""One sampled call in transformers breaks an assistant of another vocabulary for good.

`AssistantToTargetTranslator` replaces the assistant's head and embedding in place, and nothing puts them back. The new
embedding reads only the last token of its input, so later greedy calls with that assistant crash, and so does the
assistant alone.

Models: `specparity models DIR`.
"""

from findings._transformers import load, other_vocabulary, outcome, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target, assistant = load("dense"), other_vocabulary()
    before = tokens(target, **assistant)
    tokens(target, count=2, do_sample=True, **assistant)
    return before, outcome(target, **assistant)


if __name__ == "__main__":
    main(compare)
