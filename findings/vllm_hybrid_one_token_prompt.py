"""On a hybrid model with speculation, a prompt of one token gets wrong tokens if other requests are running.

`Scheduler.schedule` pads a new request with one token left to the size of a verify step. At position 0,
`gather_batch_req_state` takes that row for a prefill, whose kernels cannot drop the padding from the recurrent state.
So the model goes on as if the prompt were followed by tokens 0.

Models: `specparity models DIR --family qwen3_5`. It needs a GPU.
"""

from findings._vllm import GPU, MTP, busy, tokens, vllm
from findings.common import main


def compare() -> tuple[object, object]:
    with vllm("target --dtype float16" + " --gdn-prefill-backend triton" * GPU, MTP) as server:
        alone = [tokens(server, [token], max_tokens=8) for token in (20, 30, 40)]
        with busy(server):
            return alone, [tokens(server, [token], max_tokens=8) for token in (20, 30, 40)]


if __name__ == "__main__":
    main(compare)
