"""vLLM's server: the OpenAI interface, and the settings that its development mode shows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from specparity.harness.adapters.calls import Refused
from specparity.harness.adapters.client import Passes
from specparity.harness.adapters.metrics import counted
from specparity.harness.adapters.openai.client import OpenAIClient, named_tokenizer
from specparity.harness.adapters.protocol import EngineInfo, Feature
from specparity.harness.prompts import FolderTokenizer

_DRAFTERS = ("eagle", "eagle3", "draft_model", "mtp", "ngram")
_HINTS = {
    Feature.ACCEPTANCE: "--per-request-spec-decode-metrics detailed",
    Feature.PREFIX_CACHE: "--enable-prefix-caching --enable-prompt-tokens-details",
    Feature.LORA: "--enable-lora --lora-modules NAME=FOLDER",
}


class VllmClient(OpenAIClient):
    features = frozenset(
        Feature(name)
        for name in ("acceptance", "prefix_cache", "abort", "stop_tokens", "stop_strings", "logprobs", "penalties")
    ) | {Feature.SAMPLING, Feature.SEED}

    def describe(self) -> EngineInfo:
        info, model = super().describe(), self._config and self._config["model_config"]
        precision = model["dtype"].removeprefix("torch.") if model and not model["quantization"] else None
        version = self._web.get("/version")["version"]
        return replace(info, name="vllm", version=version, precision=precision, hints={**info.hints, **_HINTS})

    def stated(self) -> Mapping[str, Any]:
        if (config := self._config) is None:
            return {}
        cache, scheduler, ranks = (config[f"{name}_config"] for name in ("cache", "scheduler", "parallel"))
        stated = {
            "page_size": cache["block_size"],
            "graphs": self._graphed,
            "lora_specialization": config["compilation_config"]["cudagraph_specialize_lora"],
            "overlap": scheduler["async_scheduling"],
            "chunk_size": scheduler["long_prefill_token_threshold"] or None,
            "prefix_cache": cache["enable_prefix_caching"],
            "max_total_tokens": cache["num_gpu_blocks"] * cache["block_size"],
            "tp": ranks["tensor_parallel_size"],
            "pp": ranks["pipeline_parallel_size"],
            "dp": ranks["data_parallel_size"],
        }
        if backend := config["attention_config"]["backend"]:
            stated["backend"] = "triton" if "triton" in backend.lower() else "fused"
        if (speculation := config["speculative_config"]) is None:
            return stated | {"drafter": None}
        if speculation["method"] in _DRAFTERS:
            stated["drafter"] = speculation["method"]
        return stated | {"num_steps": speculation["num_speculative_tokens"], "topk": 1, "num_draft_tokens": None}

    def passes(self) -> Passes | None:
        """It does not count replays, so every step of a server that has graphs is taken for one."""
        if self._config is None:
            return None
        steps = counted(self._web.text("/metrics"), "vllm:iteration_tokens_total_count")
        return Passes(steps, steps * self._graphed)

    @cached_property
    def _config(self) -> dict[str, Any] | None:
        """Shown only under VLLM_SERVER_DEV_MODE=1."""
        try:
            return dict(self._web.get("/server_info?config_format=json")["vllm_config"])
        except Refused:
            return None

    @property
    def _graphed(self) -> bool:
        assert self._config is not None
        compilation = self._config["compilation_config"]
        return bool(compilation["cudagraph_mode"] and compilation["cudagraph_capture_sizes"])

    def _folder_tokenizer(self, card: dict[str, Any], required: bool) -> FolderTokenizer:
        return named_tokenizer(self.connection.model or card["root"])
