"""The worker process: one loaded model, and `generate` with the keyword arguments that it is sent.

It imports nothing from specparity, and uses only what transformers has offered since 4.40.
"""

import copy
import os
import re
from typing import Any

Json = dict[str, Any]
DFLASH_TENSORS = {r"^fc\.": "encoder.fc.", r"^hidden_norm\.": "encoder.output_norm_enc."}
"""From the names in the DFlash authors' checkpoints to those in transformers' one DFlash model."""


class Steps:
    """A streamer. `generate` hands it the prompt, and then what each pass of the model committed."""

    def __init__(self, prompt_length: int) -> None:
        self.sizes: list[int] = []
        self.drafted = 0
        self._known = prompt_length
        self._read = 0

    def note_pass(self, module: Any, args: tuple[Any, ...], kwargs: Json) -> None:
        ids = kwargs.get("input_ids")
        self._read = 0 if ids is None else ids.shape[-1]

    def put(self, tokens: Any) -> None:
        if self._read:
            self.sizes.append(tokens.numel())
            self.drafted += max(self._read - self._known, 0)
            self._known = 1

    def end(self) -> None:
        pass


class LoadedModel:
    def load(
        self, model: str, assistant: str | None, adapters: list[str], dtype: str, device: str, head: str | None = None
    ) -> None:
        import torch
        import transformers

        self.torch: Any = torch
        self.library: Any = transformers
        self.dtype, self.device = getattr(torch, dtype), device
        self.model = self._model(model)
        self.tokenizer = self.library.AutoTokenizer.from_pretrained(model)
        self.eos = self.model.generation_config.eos_token_id
        # The checkpoint's own sampling defaults would change what a request means.
        self.model.generation_config = self.library.GenerationConfig()
        self.adapters = adapters
        for number, adapter in enumerate(adapters):
            self.model.load_adapter(adapter, adapter_name=f"adapter{number}")
        self.helpers: Json = {}
        self.name = model
        self.head: Json = {}
        """For `mtp` and `dflash`: the drafts of a step, and what it took to load the head."""
        if head == "mtp":
            self._find_mtp()
        elif head == "dflash" and assistant is not None:
            self._load_dflash(assistant)
        elif assistant is not None:
            self._load_assistant(assistant)

    def _model(self, name: str) -> Any:
        keyword = "torch_dtype" if self.library.__version__.startswith("4.") else "dtype"
        return self.library.AutoModelForCausalLM.from_pretrained(name, **{keyword: self.dtype}).to(self.device).eval()

    def _load_assistant(self, name: str) -> None:
        assistant = self.helpers["assistant_model"] = self.sampling_assistant = self._model(name)
        self.assistant_config = assistant.generation_config
        if _text_config(assistant).vocab_size != _text_config(self.model).vocab_size:
            # Sampling across vocabularies prunes the assistant for good, and a greedy call with it then crashes.
            self.sampling_assistant = self._model(name)
            self.helpers["tokenizer"] = self.tokenizer
            self.helpers["assistant_tokenizer"] = self.library.AutoTokenizer.from_pretrained(name)

    def _find_mtp(self) -> None:
        """transformers looks for an appended head only after as many layers as the family's public models have."""
        config = _text_config(self.model)
        count, first = getattr(config, "num_mtp_layers", None), config.num_hidden_layers
        if not count:
            raise ValueError("use_mtp needs a model whose config states MTP layers, and a release that reads them")
        known = list(self.model._keys_to_ignore_on_load_unexpected or ())
        names = [f"model.layers.{layer}." for layer in range(first, first + count)]
        self.head = {"num_steps": count}
        if any("layers" in one for one in known) and not all(re.search("|".join(known), name) for name in names):
            self.head["patterns"] = self.model._keys_to_ignore_on_load_unexpected = list(map(re.escape, names))

    def _load_dflash(self, name: str) -> None:
        """A head in its authors' layout calls itself a Qwen3, and is the same network as Muse Glimmer's assistant."""
        stored, _ = self.library.PretrainedConfig.get_config_dict(name)
        loader, keywords = "AutoModel", {}
        if "dflash_config" in stored:
            loader, keywords = "MuseGlimmerAssistantModel", stored["dflash_config"] | {"key_mapping": DFLASH_TENSORS}
        load = getattr(self.library, loader).from_pretrained
        assistant, report = load(name, dtype=self.dtype, output_loading_info=True, **keywords)
        if not hasattr(assistant.config, "target_layer_ids"):
            raise ValueError(f"{name} is no DFlash head")
        if odd := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise ValueError(f"the tensors of {name} do not fit transformers' DFlash model: {', '.join(odd)}")
        self.helpers["assistant_model"] = assistant.to(self.device).eval()
        self.head = {"num_steps": assistant.config.block_size - 1, "loader": loader, "keywords": keywords}

    def describe(self) -> Json:
        config = _text_config(self.model)
        return {
            "version": self.library.__version__,
            "eos": [] if self.eos is None else [self.eos] if isinstance(self.eos, int) else self.eos,
            "vocab_size": self.model.get_output_embeddings().weight.shape[0],
            "parameters": self.model.num_parameters(),
            "context": getattr(config, "max_position_embeddings", None),
            "keywords": sorted(vars(self.library.GenerationConfig())),
            "two_tokenizers": "assistant_tokenizer" in self.helpers,
            "head": self.head,
            "folder": os.path.dirname(self.library.utils.cached_file(self.name, "config.json") or ""),
        }

    def encode(self, text: str) -> Any:
        return self.tokenizer(text)["input_ids"]

    def encode_chat(self, messages: list[Json], tools: list[Json]) -> Any:
        if not self.tokenizer.chat_template:
            raise ValueError("the model has no chat template, so give text or token ids")
        extra = {"tools": tools} if tools else {}
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **extra)
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def decode(self, tokens: list[int]) -> Any:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def generate(self, prompt: list[int], keywords: Json, adapter: str | None, seed: int | None, depth: int) -> Json:
        steps = Steps(len(prompt))
        self.torch.seed() if seed is None else self.torch.manual_seed(seed)
        with self.model.register_forward_pre_hook(steps.note_pass, with_kwargs=True):
            result = self._generate(prompt, adapter, **keywords, streamer=steps)
        tokens = result.sequences[0, len(prompt) :].tolist()
        reply = {"tokens": tokens, "steps": steps.sizes, "drafted": steps.drafted}
        for name in ("logits", "scores"):
            if keywords.get(f"output_{name}"):
                rows = [row[0] for row in getattr(result, name)]
                if shapes := [(1, *row.shape) for row in rows if row.ndim != 1]:
                    raise ValueError(f"the returned `{name}` hold a tensor of shape {shapes[0]}, not one row a token")
                reply[name] = [self._top(row, depth) for row in rows]
                reply[f"chosen_{name}"] = [_logprobs(r)[t].item() for r, t in zip(rows, tokens, strict=False)]
        return reply

    def read(self, prompt: list[int], tokens: list[int], positions: list[int], adapter: str | None, depth: int) -> Any:
        """The model's own scores, from one pass."""
        self._use(adapter)
        with self.torch.no_grad():
            logits = self.model(self._ids(prompt + tokens[: max(positions)])).logits[0, len(prompt) - 1 :]
        return [self._top(logits[position], depth) for position in positions]

    def force(self, prompt: list[int], tokens: list[int], keywords: Json, adapter: str | None, depth: int) -> Any:
        """The scores after the release's own logits processors, as plain `generate` is led along `tokens`."""
        rows = []

        def lead(ids: Any, scores: Any) -> Any:
            rows.append(self._top(scores[0], depth))
            forced = self.torch.full_like(scores, -float("inf"))
            forced[0, tokens[len(rows) - 1]] = 0
            return forced

        def done(ids: Any, scores: Any, **_: Any) -> Any:
            return self.torch.tensor([len(rows) == len(tokens)], device=ids.device)

        processors, criteria = self.library.LogitsProcessorList([lead]), self.library.StoppingCriteriaList([done])
        self._generate(prompt, adapter, **keywords, logits_processor=processors, stopping_criteria=criteria)
        return rows

    def _generate(self, prompt: list[int], adapter: str | None, **keywords: Any) -> Any:
        self._use(adapter)
        if "assistant_model" in keywords:
            keywords |= self.helpers
        if "assistant_model" in keywords and not self.head:
            if keywords.get("do_sample"):
                keywords["assistant_model"] = self.sampling_assistant
            # Some schedules write what they learn into the assistant's configuration.
            keywords["assistant_model"].generation_config = copy.deepcopy(self.assistant_config)
        if "stop_strings" in keywords:
            keywords["tokenizer"] = self.tokenizer
        if "sequence_bias" in keywords:
            keywords["sequence_bias"] = {tuple(tokens): bias for tokens, bias in keywords["sequence_bias"]}
        ids = self._ids(prompt)
        mask = self.torch.ones_like(ids)
        config = self.model.base_model.config
        layers = config.num_hidden_layers if "assistant_early_exit" in keywords else None
        try:
            return self.model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **keywords)
        finally:
            if layers is not None:  # An exception in an early exit leaves the model without its later layers.
                config.num_hidden_layers = layers

    def _use(self, adapter: str | None) -> None:
        if adapter is not None:
            self.model.enable_adapters()
            self.model.set_adapter(f"adapter{self.adapters.index(adapter)}")
        elif self.adapters:
            self.model.disable_adapters()

    def _ids(self, tokens: list[int]) -> Any:
        return self.torch.tensor([tokens], device=self.device)

    def _top(self, logits: Any, depth: int) -> list[tuple[int, float]]:
        values, ids = _logprobs(logits).topk(min(depth, len(logits)))
        return list(zip(ids.tolist(), values.tolist(), strict=True))


def _text_config(model: Any) -> Any:
    """The config of the model's text part, which a multimodal model keeps apart. Early releases lack the method."""
    return model.config.get_text_config() if hasattr(model.config, "get_text_config") else model.config


def _logprobs(logits: Any) -> Any:
    return logits.cpu().double().log_softmax(-1)
