"""A `rope_theta` in `--hf-overrides` replaces that of a drafter which was trained with another.

`SpeculativeConfig.compose_draft_hf_overrides` hands the target's rotary keys to every drafter, and not only to a head
that shares its config. A YaRN override usually repeats the target's `rope_theta`, and EAGLE heads often have their own.
Here the override only repeats what the target's config.json says, so it should change nothing.

Models: `specparity models DIR`.
"""

import json
import shlex
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from findings._vllm import EAGLE, complete, steps, vllm
from findings.common import main

THETA = {"rope_theta": 100_000.0}


def run(model_and_flags: str) -> dict[str, object]:
    with vllm(model_and_flags, EAGLE) as server:
        reply = complete(server, list(range(10, 40)), max_tokens=40)
    return {"text": reply["choices"][0]["text"], "accepted": steps(reply)}


def compare() -> tuple[object, object]:
    with TemporaryDirectory() as folder:
        config = Path(shutil.copytree("dense", folder, dirs_exist_ok=True), "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | THETA))
        override = json.dumps({"rope_parameters": {"rope_type": "default"} | THETA})
        return run(folder), run(f"{folder} --hf-overrides {shlex.quote(override)}")


if __name__ == "__main__":
    main(compare)
