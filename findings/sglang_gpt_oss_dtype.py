"""SGLang: gpt-oss ends the server if `--dtype` is not the type in its config.json.

`GptOssDecoderLayer` gives its attention and its router `config.dtype`, and everything else takes the flag's type. This
needs no speculation.

Models: `specparity models DIR --family gpt_oss`.
"""

from findings._sglang import outcome, request, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    flags, body = "--moe-runner-backend triton --dtype", request(tokens(8), 2)
    return outcome("target", f"{flags} float16", body), outcome("target", f"{flags} bfloat16", body)


if __name__ == "__main__":
    main(compare)
