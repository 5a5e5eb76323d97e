"""SGLang: under speculation, the answer runs past EOS or a stop token if a stop string follows in the same step.

`Req.update_finish_state` looks for stop strings in all the tokens of a step before it looks for stop tokens, and does
not compare where they lie. The answer then holds the stop token and what the model wrote after it.

Models: `specparity models DIR`.
"""

from findings._sglang import stopped
from findings.common import main


def compare() -> tuple[object, object]:
    return stopped(lambda ids, pieces: {"stop_token_ids": [ids[0]], "stop": [pieces[1]]})


if __name__ == "__main__":
    main(compare)
