"""A request that ends at a stop string gets no `metrics.speculative_decoding`.

`Scheduler.update_from_output` sends a request's counts only with the output that it finishes itself. A stop string is
found later, by `OutputProcessor.process_outputs`, which answers at once and aborts the request.

Models: `specparity models DIR`.
"""

from findings._vllm import EAGLE, complete, vllm
from findings.common import main


def compare() -> tuple[object, object]:
    with vllm("dense", EAGLE) as server:
        by_length = complete(server, [10, 11, 12], max_tokens=12)
        by_string = complete(server, [10, 11, 12], max_tokens=64, stop=by_length["choices"][0]["text"][-3:])
    expected, actual = ((reply["metrics"] or {}).get("speculative_decoding") for reply in (by_length, by_string))
    return f"has counts: {expected is not None}", f"has counts: {actual is not None}"


if __name__ == "__main__":
    main(compare)
