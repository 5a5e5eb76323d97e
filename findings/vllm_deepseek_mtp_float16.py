"""In float16, DeepSeek's MTP head drafts other tokens than its weights mean.

Against overflow, `DeepseekV2DecoderLayer.forward` divides each branch by `routed_scaling_factor` in float16, and the
residual only in layer 0. The head's layer starts a residual of its own and is not layer 0, so its branches count too
little. The control is a type without that guard. Rounding alone changes the counts of few answers.

Models: `specparity models DIR --family deepseek_v3`.
"""

from findings._vllm import GPU, MTP, complete, steps, vllm
from findings.common import main


def run(dtype: str) -> list[tuple[list[int], list[int]]]:
    with vllm(f"target --dtype {dtype} --block-size 16" + " --attention-backend TRITON_MLA" * GPU, MTP) as server:
        replies = [complete(server, list(range(first, first + 8))) for first in range(10, 130, 10)]
    return [(reply["choices"][0]["token_ids"], steps(reply)) for reply in replies]


def compare() -> tuple[object, object]:
    pairs = zip(run("bfloat16" if GPU else "float32"), run("float16"), strict=True)
    same = [control == half for control, half in pairs if control[0] == half[0]]
    print(f"{sum(same)} of {len(same)} equal answers have equal accepted counts")
    return "most are equal", "most are equal" if 2 * sum(same) > len(same) else "most are not"


if __name__ == "__main__":
    main(compare)
