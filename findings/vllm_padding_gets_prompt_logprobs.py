"""With speculation, a prompt of one token gets prompt logprobs for tokens that it does not have.

The scheduler pads such a prompt to the size of a verify step if other requests are running.
`PromptLogprobsWorker.compute_prompt_logprobs` takes all of the request's rows but the last for its prompt, so it
returns one more entry for each draft slot.

Models: `specparity models DIR`.
"""

from findings._vllm import EAGLE, busy, complete, vllm
from findings.common import Server, main


def scored(server: Server) -> list[list[str] | None]:
    choice = complete(server, [20], max_tokens=2, prompt_logprobs=0)["choices"][0]
    return [entry and list(entry) for entry in choice["prompt_logprobs"]]


def compare() -> tuple[object, object]:
    with vllm("dense", EAGLE) as server:
        alone = scored(server)
        with busy(server):
            return alone, scored(server)


if __name__ == "__main__":
    main(compare)
