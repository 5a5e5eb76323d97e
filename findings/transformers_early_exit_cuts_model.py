"""In transformers, an exception during an early-exit draft leaves the model without its later layers.

`EarlyExitCandidateGenerator.get_candidates` lowers `config.num_hidden_layers` and restores it without a `finally`.
After an interrupt, a lack of memory or any other exception, every later call runs only the first layers, even with no
speculation, and says nothing.

Models: `specparity models DIR`.
"""

from contextlib import suppress

from findings._transformers import load, tokens
from findings.common import main


def interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def compare() -> tuple[object, object]:
    target = load("dense")
    before = tokens(target)
    with suppress(KeyboardInterrupt), target.register_forward_pre_hook(interrupt):
        tokens(target, assistant_early_exit=2)
    return before, tokens(target)


if __name__ == "__main__":
    main(compare)
