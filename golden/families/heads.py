"""The heads. Each moves its inputs one token along the orbit, and its own random layer makes it err at times."""

from typing import Any

import torch
from torch import Tensor

from specparity.golden.families import orbit
from specparity.golden.families.orbit import CONSTANT, SIZE, TOKEN, VOTES, turn
from specparity.golden.families.parts import Builder
from specparity.golden.families.targets import FULL, SLIDING, Blueprint, gemma4_layer
from specparity.golden.recipe.checkpoint import Checkpoint, model_config
from specparity.golden.recipe.layers import frequencies
from specparity.golden.recipe.layout import HEAD_DIM, LAYERS, MASK, VOCAB, WIDTH, head

NOISE = 1.9
"""The gain of a head's own layer, where its target's layers have 1."""
TOKEN_VOTE = 0.3
"""The token's vote, where the hidden state's is 1. So with a wrong hidden state most drafts are wrong."""
BLOCK_LAYERS = 3
"""Each carries the root two rows further into a block of masks."""
_PAIRS = 12
"""The rotary pairs with which a head finds a position."""


def _joining(width: int, final: Tensor, token_scale: float = 1.0) -> Tensor:
    """[width, 2 width]: from a token's embedding and the final hidden state before it, to the head's stream."""
    token, hidden = torch.eye(width) * token_scale, torch.zeros(width, width)
    token[VOTES] *= TOKEN_VOTE / orbit.OWN_VOTE
    hidden[VOTES, VOTES] = turn(1)
    return torch.cat((token, hidden / final), 1)


def add_mtp(b: Builder, blueprint: Blueprint, final: Tensor) -> None:
    """Puts the head into its target's checkpoint: under `mtp.` for Qwen, and otherwise as one more layer."""
    at = f"model.layers.{LAYERS}"
    names = [f"{at}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
    if "mtp_num_hidden_layers" in blueprint.config:
        at, names = (
            "mtp.layers.0",
            [f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")],
        )
    else:
        b.put(f"{at}.embed_tokens", b.weights["model.embed_tokens.weight"].clone())
        b.put(f"{at}.shared_head.head", b.weights["lm_head.weight"].clone())
    rms = float(orbit.embedding(b.width).square().mean().sqrt())
    b.put(names[2], _joining(b.width, final, rms) / torch.cat((b.norm(names[0]), b.norm(names[1]))))
    b.put_norm(names[3], final)
    blueprint.layer(b, at, LAYERS, NOISE * blueprint.gain)


def assistant(blueprint: Blueprint, final: Tensor, target: dict[str, Any]) -> Checkpoint:
    """Gemma's. Its own embedding is only its lm_head."""
    b, kinds = Builder("assistant", WIDTH), [SLIDING, FULL]
    for index in range(len(kinds)):
        gemma4_layer(b, at := f"model.layers.{index}", index, 0.75 * NOISE * blueprint.gain)
        for name in ("k_proj", "v_proj", "k_norm"):
            del b.weights[f"{at}.self_attn.{name}.weight"]
    own = b.norm("model.norm")
    b.put("model.embed_tokens", orbit.lm_head(WIDTH) / own)
    b.put("pre_projection", _joining(WIDTH, final))
    b.put("post_projection", (final / own).diag())
    text = {name: value for name, value in target.items() if not name.startswith(("swa_", "v_head", "architectures"))}
    text |= {"num_hidden_layers": len(kinds), "num_kv_shared_layers": len(kinds), "layer_types": kinds}
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": WIDTH,
        "use_ordered_embeddings": False,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        "text_config": text | {"final_logit_softcapping": None, "tie_word_embeddings": True},
    }
    return Checkpoint(config, b.weights)


def _mixing(b: Builder, shares: tuple[float, ...]) -> Tensor:
    """[width, taps x width]: a blend of the tapped states, in which each of them and their order matter."""
    blocks = [share * torch.eye(WIDTH) + orbit.writing(b.draw, WIDTH, WIDTH, 0.05) for share in shares]
    return torch.cat(blocks, 1)


def eagle3() -> Checkpoint:
    """Its stream starts from the hidden state, so the token comes in through a head that attends to its own row."""
    b, at = Builder("eagle3", WIDTH), "midlayer.self_attn"
    b.put("fc", _mixing(b, (0.1, 0.2, 0.7)))
    norms = torch.cat((b.norm("midlayer.input_layernorm"), b.norm("midlayer.hidden_norm")))
    q, k, v = (
        torch.cat([orbit.reading(b.draw, rows, WIDTH, gain) for _ in range(2)], 1)
        for rows, gain in ((4 * HEAD_DIM, 1.1), (2 * HEAD_DIM, 1.1), (2 * HEAD_DIM, 0.7))
    )
    o = orbit.writing(b.draw, WIDTH, 4 * HEAD_DIM, 1.3 * NOISE)
    q[head(0)] = 4 * k[head(0)]
    v[head(0)], o[:, : 2 * HEAD_DIM] = 0, 0
    hidden_votes = slice(WIDTH, WIDTH + SIZE)
    # It takes the old votes out of the residual, and puts them back one token further.
    v[:SIZE, TOKEN], v[:SIZE, hidden_votes] = 0.33 * torch.eye(SIZE), turn(1) - 0.9 * torch.eye(SIZE)
    o[VOTES, :SIZE] = torch.eye(SIZE)
    for name, matrix in {"q": q / norms, "k": k / norms, "v": v / norms, "o": o}.items():
        b.put(f"{at}.{name}_proj", matrix)
    b.mlp("midlayer.mlp", b.norm("midlayer.post_attention_layernorm"), 0.15 * NOISE)
    b.put("lm_head", orbit.lm_head(WIDTH) / b.norm("norm"))
    layers = "eagle_aux_hidden_state_layer_ids"
    stated = {layers: [1, 2, 3], "eagle_config": {layers: [0, 1, 2]}, "draft_vocab_size": VOCAB}
    return Checkpoint(model_config("LlamaForCausalLMEagle3", 1) | stated, b.weights)


def _block_layer(b: Builder, at: str, lead: int) -> None:
    """Heads 0 and 1 copy the token from one and two rows back, moved on as far. Its vote is `lead` tokens behind."""
    norm = b.norm(f"{at}.input_layernorm")
    b.attention(f"{at}.self_attn", norm, 0.1 * NOISE)
    q, k, v, o = (b.weights[f"{at}.self_attn.{name}_proj.weight"] for name in "qkvo")
    q[: 2 * HEAD_DIM], k[head(0)], v[head(0)], o[:, : 2 * HEAD_DIM] = 0, 0, 0, 0
    amplitude, first, second = (
        0.85 ** torch.arange(_PAIRS),
        slice(0, _PAIRS),
        slice(HEAD_DIM // 2, HEAD_DIM // 2 + _PAIRS),
    )
    k[first, CONSTANT], v[:SIZE, TOKEN] = amplitude, torch.eye(SIZE) / norm[TOKEN]
    for index, distance in enumerate((1, 2)):
        angles = frequencies()[:_PAIRS] * distance
        q[head(index)][first, CONSTANT] = amplitude * angles.cos()
        q[head(index)][second, CONSTANT] = -amplitude * angles.sin()
        columns, share = slice(index * HEAD_DIM, index * HEAD_DIM + SIZE), 1 / distance
        o[TOKEN, columns], o[VOTES, columns] = share * turn(distance), share * turn(distance - lead) / 2
    for role in "qk":
        b.put_norm(f"{at}.self_attn.{role}_norm", torch.full((HEAD_DIM,), 2.5))
    b.mlp(f"{at}.mlp", b.norm(f"{at}.post_attention_layernorm"), 0.15 * NOISE)


def _block_head(architecture: str, final: Tensor, lead: int) -> tuple[Builder, dict[str, Any]]:
    b = Builder(architecture, WIDTH)
    mixing = _mixing(b, (0.3, 0.7))
    # The state before the root votes for the root, so it stands in for the token before the root.
    mixing[TOKEN] = mixing[VOTES]
    b.put("fc", mixing)
    b.norm("hidden_norm")
    for index in range(BLOCK_LAYERS):
        _block_layer(b, f"layers.{index}", lead)
    b.put_norm("norm", final)
    return b, model_config(architecture, BLOCK_LAYERS) | {
        "model_type": "qwen3",
        "num_target_layers": LAYERS,
        "layer_types": [FULL] * BLOCK_LAYERS,
        "block_size": 8,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 2]},
    }


def dflash(final: Tensor) -> Checkpoint:
    b, config = _block_head("DFlashDraftModel", final, lead=1)
    return Checkpoint(config, b.weights)


def dspark(final: Tensor) -> Checkpoint:
    """Its Markov head votes for the token that follows the last draft on the orbit."""
    b, config = _block_head("Qwen3DSparkModel", final, lead=0)
    before, bias = torch.zeros(VOCAB, HEAD_DIM), torch.zeros(VOCAB, HEAD_DIM)
    before[:, :SIZE], bias[:, :SIZE] = orbit.codes(), 0.1 * orbit.lm_head(WIDTH)[:, VOTES]
    b.put("markov_head.markov_w1", before)
    b.put("markov_head.markov_w2", bias)
    b.put("confidence_head.proj", orbit.random_map(b.draw, 1, WIDTH + HEAD_DIM, 1))
    b.weights["confidence_head.proj.bias"] = torch.ones(1)
    b.put("embed_tokens", orbit.embedding(WIDTH))
    b.put("lm_head", orbit.lm_head(WIDTH) / final)
    markov = {"markov_rank": HEAD_DIM, "markov_head_type": "vanilla"}
    confidence = {"enable_confidence_head": True, "confidence_head_with_markov": True}
    return Checkpoint(config | config["dflash_config"] | markov | confidence, b.weights)
