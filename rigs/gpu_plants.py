"""Plant a bug in a throwaway copy of an engine that is installed for a GPU: in its graphs, a family, or rigs/cpu.

`python -m rigs.gpu_plants NAME SITE_PACKAGES FOLDER` writes the copy. Put FOLDER first on the server's PYTHONPATH.
"""

import argparse
from pathlib import Path

from rigs.cpu.engines import SGLANG, VLLM
from rigs.cpu.overlays import Edit, write_overlay
from rigs.cpu.plants import PLANTS, Plant
from rigs.family_plants import IN_FAMILIES

_GRAPHS = "vllm/v1/worker/gpu/cudagraph_utils.py"
_TOGGLING = "test_toggling_under_replay[default]"
_OTHER_KEY = "graph dispatch: a batch replayed a graph that was captured under the other LoRA key"
_PER_REQUEST = "        num_tokens_per_req = (\n            self."
_EAGER = "            need_eager=is_profile or skip_compiled,\n"
_STORED = "                        self.graphs[desc] = graph\n"
_REPLAY = """\
                        if self.vllm_config.lora_config and not isinstance(self, ModelCudaGraphManager):
                            graph.replay()
"""
IN_GRAPHS = (
    Plant(
        "qo-indptr-stride",
        SGLANG,
        Edit(
            "sglang/srt/layers/attention/triton_backend.py",
            f"{_PER_REQUEST}num_draft_tokens\n",
            f"{_PER_REQUEST}speculative_num_steps + 1\n",
        ),
        "test_replay_equals_eager[topk=4,batch_size=4]",
        "draft-extend: the draft tree is not the oracle's",
    ),
    Plant(  # On a GPU a fused kernel finds the bonus token, so this replaces the plant of the same name.
        "bonus-stride",
        SGLANG,
        Edit("sglang/kernels/ops/speculative/eagle.py", "accept_index.stride(0),", "predict.numel() // bs,"),
        "test_batched[topk=4,num_steps=2]",
        "/generate broke off",
    ),
    Plant(
        "lora-key-target",
        VLLM,
        Edit("vllm/v1/worker/gpu/model_runner.py", f"{_EAGER}            num_active_loras=num_active_loras,\n", _EAGER),
        _TOGGLING,
        "prefill: a prefill's logits are not the oracle's",  # Prefills have graphs too, and come first.
    ),
    Plant(
        "lora-key-drafter",
        VLLM,
        Edit(
            _GRAPHS,
            "= lora_capture_cases or [0]\n",
            "= lora_capture_cases or ([0, 1] if vllm_config.lora_config else [0])\n",
        ),
        _TOGGLING,
        _OTHER_KEY,
    ),
    Plant(
        "replay-before-sealing",
        VLLM,
        Edit(_GRAPHS, _STORED, _STORED + _REPLAY),
        _TOGGLING,
        "warm-up: a graph was replayed before capture was sealed",
    ),
)


def main() -> None:
    plants = {plant.name: plant for plant in (*PLANTS, *IN_GRAPHS, *IN_FAMILIES)}
    parser = argparse.ArgumentParser(prog="python -m rigs.gpu_plants", description=__doc__)
    parser.add_argument("name", choices=plants)
    parser.add_argument("site_packages", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    plant = plants[args.name]
    write_overlay(args.site_packages, args.folder, [plant.engine.name], [plant.edit])
    print(f"{plant.case} on {plant.family or 'the Llama'} must fail with: {plant.claim}")


if __name__ == "__main__":
    main()
