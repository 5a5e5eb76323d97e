"""With speculation, a Lark grammar with `max_tokens=` or `stop=` fails in the middle of its answer.

`StructuredOutputManager.grammar_bitmask` advances the grammar over the drafts and rolls it back. llguidance cannot roll
such a grammar back, and its matcher is then in error for good. `GuidanceGrammar.rollback` only logs that.

Models: `specparity models DIR`.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from findings._vllm import GREEDY, OWN_DRAFTER, vllm
from findings.common import main

GRAMMAR = 'start: word "!"\nword[max_tokens=20]: /[^!]+/'
REQUEST = GREEDY | {"prompt": [10, 11, 12], "max_tokens": 30, "ignore_eos": False}
# llguidance reads no tokenizer without a decoder for bytes.
DECODER = {"decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}}


def run(model: str, speculation: dict[str, object] | None) -> str:
    with vllm(f"{model} --structured-outputs-config.backend guidance", speculation) as server:
        outcome = server.outcome("/v1/completions", structured_outputs={"grammar": GRAMMAR}, **REQUEST)
        print(server.logged("LLMatcher error"))
        return outcome


def compare() -> tuple[object, object]:
    with TemporaryDirectory() as folder:
        tokenizer = Path(shutil.copytree("dense", folder, dirs_exist_ok=True), "tokenizer.json")
        tokenizer.write_text(json.dumps(json.loads(tokenizer.read_bytes()) | DECODER))
        return run(folder, None), run(folder, OWN_DRAFTER)


if __name__ == "__main__":
    main(compare)
