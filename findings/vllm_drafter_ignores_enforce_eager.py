"""`enforce_eager` in `--speculative-config` has no effect.

It is documented to override the target's setting, but nothing reads it: `DraftModelSpeculatorConfig.configure` passes
the target's, and `GPUModelRunner.capture_model` always captures the drafter's graphs too.

Models: `specparity models DIR`. It needs a GPU.
"""

from findings._vllm import EAGLE, vllm
from findings.common import main

GRAPHS = "--no-enforce-eager --compilation-config.mode 0 --compilation-config.cudagraph_mode FULL_DECODE_ONLY"


def compare() -> tuple[object, object]:
    with vllm(f"dense {GRAPHS}", EAGLE | {"enforce_eager": True}) as server:
        return None, server.logged("Capturing prefill CUDA graphs")


if __name__ == "__main__":
    main(compare)
