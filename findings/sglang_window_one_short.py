"""SGLang: on the Triton backend, plain decoding sees one key fewer of a sliding window than speculation does.

`update_sliding_window_buffer` keeps `sliding_window - 1` keys, and in a decoding step the token's own is among them. A
prefill and a verify step see the whole window. The control is a prefill of the same tokens.

Models: `specparity models DIR --family gpt_oss`.
"""

from findings._sglang import sglang, tokens, wrong_logprobs
from findings.common import main


def compare() -> tuple[object, object]:
    with sglang("target", "--moe-runner-backend triton") as server:
        return wrong_logprobs(server, tokens(20), 24)


if __name__ == "__main__":
    main(compare)
