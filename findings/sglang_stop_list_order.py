"""SGLang: under speculation, the answer runs past a stop string if another one follows in the same step.

`Req._check_str_based_finish` takes the first string of the request's list that occurs in the step's tokens, and not the
one that occurs first. The answer then holds the earlier stop string.

Models: `specparity models DIR`.
"""

from findings._sglang import stopped
from findings.common import main


def compare() -> tuple[object, object]:
    return stopped(lambda _, pieces: {"stop": [pieces[1], pieces[0]]})


if __name__ == "__main__":
    main(compare)
