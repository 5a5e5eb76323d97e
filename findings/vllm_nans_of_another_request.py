"""With speculation, NaNs in the logits are counted for the wrong request, or for none.

`RejectionSampler.__call__` counts them for each row of logits, of which a request has one more than it has drafts.
`AsyncOutput.get_output` pairs those counts with the requests. So `vllm:corrupted_requests_total` and
`VLLM_RAISE_ON_LOGIT_NANS` see only a batch's first rows. Here one token's embedding is NaN.

Models: `specparity models DIR`.
"""

import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from findings._vllm import NGRAM, busy, complete, metric, vllm
from findings.common import Server, main


def spoil_first_embedding(weights: Path) -> None:
    with weights.open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        file.seek(header["model.embed_tokens.weight"]["data_offsets"][0] + 256, os.SEEK_CUR)
        file.write(b"\xff" * 4)


def corrupted(server: Server) -> float:
    before = metric(server, "corrupted_requests_total")
    complete(server, [10, 11, 1], max_tokens=1)
    return metric(server, "corrupted_requests_total") - before


def compare() -> tuple[object, object]:
    os.environ["VLLM_COMPUTE_NANS_IN_LOGITS"] = "1"
    with TemporaryDirectory() as folder:
        shutil.copytree("dense", folder, dirs_exist_ok=True)
        spoil_first_embedding(Path(folder, "model.safetensors"))
        with vllm(folder, NGRAM) as server:
            alone = corrupted(server)
            with busy(server):
                return alone, corrupted(server)


if __name__ == "__main__":
    main(compare)
