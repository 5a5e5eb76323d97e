"""llama.cpp: with a draft model, a request that goes on from a restored slot ends the server.

Saving and restoring a slot covers only the target's cache. The draft model's cache keeps what the slot held before, so
it refuses the next positions. `update_slots` does not handle that failure of `common_speculative_process`, and aborts.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from tempfile import TemporaryDirectory

from findings._llamacpp import PROMPT, complete, drafter, llama, tokens
from findings.common import main


def continued(*flags: str) -> object:
    with TemporaryDirectory() as folder, llama("llama", f"--slot-save-path {folder}", *flags) as server:
        complete(server, n_predict=1)
        server.post("/slots/0?action=save", filename="saved")
        complete(server, [60, 61], n_predict=1)
        server.post("/slots/0?action=restore", filename="saved")
        return tokens(server, [*PROMPT, 50, 51], n_predict=8, cache_prompt=True)


def compare() -> tuple[object, object]:
    return continued(), continued(drafter("llama"))


if __name__ == "__main__":
    main(compare)
