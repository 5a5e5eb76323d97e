"""A target on transformers' own model code, for the families that ours lacks.

It casts to float32 inside, so it is no oracle for the exact gate in float64. No checkpoint's own code is ever run.
"""

from __future__ import annotations

import inspect
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens
from specparity.harness.oracle.architecture import MAX_LAYERS, is_head, own_code_reads, read_model
from specparity.harness.oracle.checkpoint import CheckpointConfig, Weights
from specparity.harness.oracle.routing import Router
from specparity.harness.oracle.target import Routing, Target, TargetPass

LayerCaches = dict[int, tuple[Tensor, Tensor]]
"""By layer: keys and values [1, kv_heads, tokens, head_dim]. Under latent attention, the latents and rotary keys."""
_DEQUANTIZED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
"""The formats that transformers can turn back into floats, with the class that asks it to."""


def library(needed_for: str) -> Any:
    insist(find_spec("transformers"), f"{needed_for} needs transformers: pip install 'specparity[transformers]'")
    return import_module("transformers")


@contextmanager
def refusing(folder: Path) -> Iterator[None]:
    """Silences transformers, and makes one line of any error that it raises over a checkpoint."""
    logging = library(str(folder)).utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each model's code fails in its own way.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{folder}: transformers cannot run it: {type(error).__name__}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def text_section(config: CheckpointConfig) -> CheckpointConfig:
    """The language model's part of a multimodal config, or else all of it."""
    return config.section("text_config") if config.get("text_config") else config


def refuse_unknown(path: Path) -> None:
    """Refuses what neither kind of target reads from its config.json alone, and so before any download."""
    if path.is_file() and not is_head(config := CheckpointConfig.read(path)):
        refuse_as_target(config)


def refuse_as_target(config: CheckpointConfig) -> None:
    if own_code_reads(config):
        read_model(config)
    else:
        _refuse_for_transformers(config)


def _refuse_for_transformers(config: CheckpointConfig) -> None:
    kind = config.get("model_type")
    config.check(isinstance(kind, str), "model_type", "must name the architecture")
    quantization = config.section("quantization_config")
    quantization.only("quant_method", *_DEQUANTIZED)
    config.check(not quantization.values or quantization.get("quant_method"), "quantization_config", "names no method")
    for rope in map(text_section(config).section, ("rope_scaling", "rope_parameters")):
        for key in ("rope_type", "type"):
            fixed = rope.get(key) not in ("longrope", "su", "dynamic")
            rope.check(fixed, key, "is not supported: transformers scales it by each pass's length, unlike the engines")
    text_section(config).size("num_hidden_layers", 1, most=MAX_LAYERS)
    transformers = library(f"{config.path}: model_type={kind!r:.80} with these settings")
    known = import_module("transformers.models.auto.modeling_auto").MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    config.check(kind in known, "model_type", f"is not supported: transformers {transformers.__version__} lacks it")


def loaded(kind: Any, folder: Path, like: Weights, **keywords: Any) -> Any:
    """A model with all its weights. transformers itself would leave a missing one random."""
    with refusing(folder):
        model, report = kind.from_pretrained(
            folder, dtype=like.dtype, trust_remote_code=False, output_loading_info=True, **keywords
        )
    insist(not report["missing_keys"], f"{folder} has no tensor {min(report['missing_keys'], default='')}")
    return model.to(like.device, like.dtype).eval().requires_grad_(False)


def cache_keyword(module: Any) -> str:
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


@dataclass(frozen=True)
class TextSizes:
    width: int
    depth: int
    vocab_size: int
    heads: int
    routing_width: int = 0
    """No engine shows us these models' routing, so none is forced."""


class TransformersModel:
    """Its weights are loaded at first use, so that a job that does not fit in memory can be refused."""

    def __init__(self, config: CheckpointConfig, dtype: torch.dtype, device: str) -> None:
        _refuse_for_transformers(config)
        self.stored, folder = config, config.path.parent
        self.weights = Weights(folder, dtype, device, lambda name: name.removeprefix("model."))
        self._library = library(str(folder))
        with refusing(folder):
            self._whole = self._library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            text = self.config = self._whole.get_text_config()
            heads = getattr(text, "num_attention_heads", 1)
            self.arch = TextSizes(text.hidden_size, text.num_hidden_layers, text.vocab_size, heads)
        self.last_read = lru_cache(1)(self._read)

    @cached_property
    def outline(self) -> Any:
        """The model without its weights."""
        with refusing(self.weights.folder), torch.device("meta"):
            return self._library.AutoModelForCausalLM.from_config(self._whole, trust_remote_code=False)

    @cached_property
    def model(self) -> Any:
        keywords: dict[str, Any] = {"experts_implementation": "eager"}
        if method := self.stored.section("quantization_config").get("quant_method"):
            keywords["quantization_config"] = getattr(self._library, _DEQUANTIZED[method])(dequantize=True)
        return loaded(self._library.AutoModelForCausalLM, self.weights.folder, self.weights, **keywords)

    def ids(self, values: Tokens | list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.weights.device)

    def embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.model.get_input_embeddings()(tokens)
        return embedded

    def logits(self, x: Tensor) -> Tensor:
        return self._capped(x) * self._scale

    def _capped(self, x: Tensor) -> Tensor:
        logits: Tensor = self.model.get_output_embeddings()(x)
        cap = getattr(self.config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    @cached_property
    def _scale(self) -> float:
        """The factor that some families put on their logits. It is measured, which also proves the rest of `logits`."""
        output = self._run((0, 1, 2), output_hidden_states=True, use_cache=False)
        theirs, ours = output.logits[0].to(self.weights.dtype), self._capped(output.hidden_states[-1][0])
        scale = float(theirs.norm() / ours.norm()) if theirs.shape == ours.shape else 0.0
        fits = scale and torch.allclose(theirs, ours * scale, atol=1e-4 * float(theirs.abs().max()))
        insist(fits, f"{self.weights.folder}: its logits are not finite, or not a multiple of its lm_head's")
        return 1.0 if abs(scale - 1) < 1e-5 else scale

    def _read(self, tokens: Tokens) -> tuple[tuple[Tensor, ...], LayerCaches]:
        """The states as in `TargetPass`, and what each attention layer wrote to its cache."""
        decoder, written, last = self.model.get_decoder(), LayerCaches(), list[Tensor]()
        cache = self._library.DynamicCache(config=self.config)
        update = cache.update

        def noting(keys: Tensor, values: Tensor, layer: int, *args: Any, **keywords: Any) -> Any:
            written[layer] = keys, values  # A sliding layer's own cache drops its older keys.
            return update(keys, values, layer, *args, **keywords)

        cache.update = noting
        norm = getattr(decoder, "norm", None)
        hook = norm and norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
        try:
            output = self._run(tokens, output_hidden_states=True, **self._with(cache))
        finally:
            if hook:
                hook.remove()
        *inputs, final = output.hidden_states
        return tuple(state[0] for state in (*inputs, last[-1] if last else final, final)), written

    def delta_states(self, tokens: Tokens) -> Tensor | None:
        """The states of the gated delta layers. transformers keeps keys before values, and the engines after."""
        if not getattr(self.config, "linear_key_head_dim", None):
            return None
        cache = self._library.DynamicCache(config=self.config)
        self._run(tokens, **self._with(cache))
        kept = (getattr(layer, "recurrent_states", None) for layer in cache.layers)
        # Later releases number a layer's states.
        return torch.cat([one[0] if isinstance(one, dict) else one for one in kept if one is not None]).mT

    def _run(self, tokens: Tokens, **keywords: Any) -> Any:
        with refusing(self.weights.folder):
            return self.model(self.ids(tokens)[None], **keywords)

    def _with(self, cache: Any) -> dict[str, Any]:
        """The keywords for a pass with this cache, and with the logits of its last row only."""
        last = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(self.model.forward).parameters else {}
        return {cache_keyword(self.model): cache, "use_cache": True} | last

    def decode(self, prompt: Tokens) -> Generator[Tensor, int, None]:
        fed, keywords = prompt, self._with(self._library.DynamicCache(config=self.config))
        while True:
            fed = ((yield self._run(fed, **keywords).logits[0, -1]),)

    @torch.inference_mode()
    def generate_together(self, prompts: Sequence[Tokens], count: int) -> list[Tokens]:
        """`count` greedy tokens after each prompt, past any EOS. Padding may move them, so the caller verifies them."""
        longest, model = max(map(len, prompts)), self.model
        padded = torch.stack([self.ids((0,) * (longest - len(prompt)) + prompt) for prompt in prompts])
        mask = torch.arange(longest, device=padded.device) >= longest - self.ids(list(map(len, prompts)))[:, None]
        model.generation_config = self._library.GenerationConfig(do_sample=False, max_new_tokens=count, pad_token_id=0)
        with refusing(self.weights.folder):
            return list(map(tuple, model.generate(padded, attention_mask=mask.long())[:, longest:].tolist()))


def stacked(caches: LayerCaches, config: Any) -> Tensor | None:
    """As `TargetPass.kv`. Under latent attention, K and V are the halves of the one vector that engines cache."""
    pairs: list[Sequence[Tensor]] = list(caches.values())
    if getattr(config, "kv_lora_rank", None):
        if any(keys.shape[1::2] != (1, config.kv_lora_rank) for keys, _ in pairs):
            return None  # Older releases of transformers cache the expanded keys and values.
        # transformers sorts the rotary channels into evens and odds, and the engines leave them interleaved.
        sorts = getattr(config, "rope_interleave", False)
        turned = (torch.stack(rotary.chunk(2, -1), -1).flatten(-2) if sorts else rotary for _, rotary in pairs)
        pairs = [torch.cat((pair[0], rotary), -1).chunk(2, -1) for pair, rotary in zip(pairs, turned, strict=True)]
    if len({tensor.shape for pair in pairs for tensor in pair}) != 1:
        return None
    return torch.stack([torch.cat(tuple(pair)) for pair in pairs]).transpose(2, 3)


class TransformersTarget(Target):
    decoder: TransformersModel

    def __init__(self, config: CheckpointConfig, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.decoder = TransformersModel(config, dtype, device)

    def compute(self, tokens: Tokens, adapter: str | None, forced: Routing) -> TargetPass:
        self._refuse(adapter)
        states, caches = self.decoder.last_read(tokens)
        size = sum(tensor.nbytes for pair in caches.values() for tensor in pair)
        return TargetPass(
            states, lambda: stacked(caches, self.decoder.config), Router(len(tokens), 0, (), states[0]), size
        )

    def decode(self, prompt: Tokens, adapter: str | None) -> Generator[Tensor, int, None]:
        self._refuse(adapter)
        self.check(prompt)
        return self.decoder.decode(prompt)

    def recurrent_states(self, tokens: Tokens) -> Tensor | None:
        self.check(tokens)
        return self.decoder.delta_states(tokens)

    def _refuse(self, adapter: str | None) -> None:
        insist(adapter is None, f"the oracle applies no LoRA adapter to a {self.decoder.config.model_type} target")
