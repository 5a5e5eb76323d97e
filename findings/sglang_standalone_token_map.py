"""SGLang: STANDALONE with `--speculative-token-map` ends the server.

`StandaloneDraftWorker` loads the map, but its `init_lm_head` does not cut the head down to the map's tokens as EAGLE's
does. `draft_forward` then uses an id of the whole vocabulary as an index into the map. An id within the map's length
becomes another token, and any other is out of bounds. On a GPU it fails sooner, since the map stays on the CPU. EAGLE
with the same map is the control.

Models: `specparity models DIR`.
"""

import pickle
import tempfile
import zipfile

from findings._sglang import drafter, outcome, request, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    body = request(tokens(8), 8)
    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        # What `torch.save` writes for a list.
        with zipfile.ZipFile(file.name, "w") as archive:
            archive.writestr("map/data.pkl", pickle.dumps(list(range(0, 256, 4)), protocol=2))
            archive.writestr("map/version", "3")
        flag = f"--speculative-token-map {file.name}"
        eagle = outcome("dense", f"{drafter('EAGLE', 'sglang/eagle')} {flag}", body)
        return eagle, outcome("dense", f"{drafter('STANDALONE', 'draft_model')} {flag}", body)


if __name__ == "__main__":
    main(compare)
