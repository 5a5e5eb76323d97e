"""SGLang: Gemma's assistant ends the server at its first request under `--disable-overlap-schedule`.

That scheduler passes `pp_proxy_tensors`, which `FrozenKVMTPWorkerV2.forward_batch_generation` does not take.

Models: `specparity models DIR --family gemma4`. It needs a GPU.
"""

from findings._sglang import drafter, outcome, request, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    flags, body = drafter("NEXTN", "mtp"), request(tokens(8), 8)
    return outcome("target", flags, body), outcome("target", f"{flags} --disable-overlap-schedule", body)


if __name__ == "__main__":
    main(compare)
