"""vLLM's server: the OpenAI interface, the settings that its development mode shows, and the replays in its log."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from specparity.engine.requests import Output
from specparity.engine.settings import OWN_DRAFTER
from specparity.harness.clients.boundaries import stated_boundaries
from specparity.harness.clients.calls import Call, Refused
from specparity.harness.clients.client import WHOLE_CACHES, Connection, Passes, not_neutral
from specparity.harness.clients.openai.client import OpenAIClient, served_tokenizer
from specparity.harness.clients.openai.dialect import Dialect
from specparity.harness.clients.web import counter_total
from specparity.harness.core.features import BLANK_FIRST_EMBEDDING, QUERY_BEFORE_ROOT, EngineInfo, Feature
from specparity.harness.prompts import Tokenizer

BUNDLED_DRAFTERS: dict[str, tuple[str, dict[str, Any] | None]] = {
    "eagle": ("eagle", {"architectures": ["LlamaForCausalLM"]}),
    "eagle3": ("eagle3", {"max_position_embeddings": 4096, "architectures": ["LlamaForCausalLM"]}),
    "draft_model": ("draft_model", None),
    OWN_DRAFTER: ("draft_model", None),
}
"""For `specparity models`: each drafter's method, and what its own copy's config.json must say, if it needs one."""
_DRAFTERS = ("eagle", "eagle3", "draft_model", "mtp", "ngram", "dflash", "dspark")
_NEUTRAL = {
    "method": _DRAFTERS,
    "num_speculative_tokens_per_batch_size": (),
    "rejection_sample_method": ("standard", "block"),
    "enable_adaptive_verification": (False,),
    "draft_lm_head_quantization": (),
    "kv_cache_dtype": WHOLE_CACHES,
}
"""The parts of --speculative-config that change acceptance, with the values beside None that do not."""
_HINTS = {
    Feature.ACCEPTANCE: "--per-request-spec-decode-metrics detailed",
    Feature.PREFIX_CACHE: "--enable-prefix-caching --enable-prompt-tokens-details",
    Feature.LORA: "--enable-lora --lora-modules NAME=FOLDER",
    Feature.GRAPHS: "--cudagraph-metrics and VLLM_SERVER_DEV_MODE=1 in a command of the --config file",
    Feature.UPKEEP: "--allow-flush, and a server with VLLM_SERVER_DEV_MODE=1",
}
_CHUNK = "long_prefill_token_threshold"
_STEPS = "vllm:iteration_tokens_total_count"
PATIENCE = 30.0
"""Seconds to wait for the log's statistics, which come every 10 s by default."""
_STATS = re.compile(r"(Engine \d+|Aggregated): Avg prompt throughput.* Finished: (\d+) reqs")
_ROW = re.compile(r"\| \d+ +\| \d+ +\| (\d+) +\| (\w+) +\| (\d+) +\|")
"""A row of the `--cudagraph-metrics` table: batch tokens, graph tokens, padding, kind of graph, and steps."""


class VllmClient(OpenAIClient):
    features = frozenset(
        Feature(name)
        for name in ("acceptance", "prefix_cache", "abort", "stop_tokens", "stop_strings", "logprobs", "penalties")
    ) | {Feature.SAMPLING, Feature.SEED}
    probe = ("vllm.general_plugins", Path(__file__).with_name("probe.py"))
    refusals = ("Pipeline parallelism is not supported for this model", "does not support async scheduling")

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._log = None if connection.log is None else GraphLog(connection.log)
        self._in_flight: list[None] = []

    def describe(self) -> EngineInfo:
        info, model = super().describe(), self._config and self._config["model_config"]
        precision = model["dtype"].removeprefix("torch.") if model and not model["quantization"] else None
        version = self._web.get("/version")["version"]
        device = self._config["device_config"]["device"] if self._config else None
        hints = {**info.hints, **_HINTS}
        info = replace(info, head_conventions=frozenset({BLANK_FIRST_EMBEDDING, QUERY_BEFORE_ROOT}))
        info = replace(info, name="vllm", version=version, precision=precision, hints=hints, device=device)
        return info if self._config is None else self._with_limits(info, self._config)

    def upkeep(self, kind: str) -> None:
        reload = "/collective_rpc", {"method": "reload_weights"}
        calls: dict[str, list[tuple[str, dict[str, str] | None]]] = {
            "flush": [("/reset_prefix_cache", None)],
            "pause": [("/pause?mode=keep", None), ("/resume", None)],
            "sleep": [("/sleep?level=1", None), ("/wake_up", None)],
            "reload": [reload],
        }
        if self._config and self._config["model_config"]["enable_sleep_mode"]:  # As a trainer does between rollouts.
            wake = [(f"/wake_up?tags={tag}", None) for tag in ("weights", "kv_cache")]
            calls["reload"] = [("/sleep?level=2", None), wake[0], reload, wake[1]]
        for path, body in calls[kind]:
            self._web.tell(path, body)

    def generate(self, call: Call) -> Output:
        with self._flying():
            return super().generate(call)

    def abandon(self, call: Call, after: int) -> Output:
        with self._flying():
            return super().abandon(call, after)

    def stated(self) -> Mapping[str, Any]:
        if (config := self._config) is None:
            return {}
        cache, scheduler, ranks = (config[f"{name}_config"] for name in ("cache", "scheduler", "parallel"))
        compilation, target = config["compilation_config"], config["model_config"]["model"]
        stated = {
            "page_size": cache["block_size"],
            "graphs": bool(compilation["cudagraph_mode"] and compilation["cudagraph_capture_sizes"]),
            "lora_specialization": compilation["cudagraph_specialize_lora"],
            "overlap": scheduler["async_scheduling"],
            "chunk_size": scheduler[_CHUNK] or None,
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
        if stated.get("drafter") == "draft_model" and PurePath(speculation["model"]) == PurePath(target):
            stated["drafter"] = OWN_DRAFTER
        return stated | {"num_steps": speculation["num_speculative_tokens"], "topk": 1, "num_draft_tokens": None}

    def acceptance_settings(self) -> Mapping[str, Any]:
        if not (self._config and (speculation := self._config["speculative_config"])):
            return {}
        neutral = _NEUTRAL | {"quantization": (self._config["model_config"]["quantization"],)}
        named = not_neutral(speculation, neutral)
        named |= not_neutral(self._config["cache_config"], {"cache_dtype": WHOLE_CACHES})
        # The threshold cuts a verify step as it cuts a prompt, whenever the server has a second request.
        if 0 < (limit := self._config["scheduler_config"][_CHUNK]) <= speculation["num_speculative_tokens"]:
            named[_CHUNK] = limit
        return named

    def passes(self) -> Passes | None:
        """The counters from `/metrics`, and the replays from the log. Those are None while a request is in flight."""
        try:
            page = self._web.text("/metrics")
        except Refused:
            return None
        if _STEPS not in page:  # --disable-log-stats
            return None
        graphed, padded = self._replays(counter_total(page, "vllm:request_success_total")) or (None, None)
        return Passes(counter_total(page, _STEPS), graphed, padded, counter_total(page, "vllm:num_preemptions_total"))

    def _with_limits(self, info: EngineInfo, config: dict[str, Any]) -> EngineInfo:
        cache, scheduler, speculation = (
            config[f"{name}_config"] or {} for name in ("cache", "scheduler", "speculative")
        )
        boundaries = stated_boundaries(
            block=cache["block_size"],
            token_budget=scheduler.get("max_num_batched_tokens"),
            chunk=scheduler[_CHUNK],
            drafter_context=(speculation.get("draft_model_config") or {}).get("max_model_len"),
        )
        rows = 1 + speculation.get("num_speculative_tokens", 0)
        graphs = (size // rows for size in config["compilation_config"]["cudagraph_capture_sizes"] or ())
        sizes = tuple(sorted({*graphs, scheduler.get("max_num_seqs", 0)} - {0}))
        info = replace(info, boundaries={**info.boundaries, **boundaries}, batch_sizes=sizes)
        if not self.connection.may_flush:
            return info
        sleeps = ("sleep",) if config["model_config"].get("enable_sleep_mode") else ()
        return replace(info, features=info.features | {Feature.UPKEEP}, upkeep=("flush", "pause", *sleeps, "reload"))

    def _body(self, call: Call) -> dict[str, Any]:
        return super()._body(call) | ({"request_id": call.id} if call.id else {})

    @contextmanager
    def _flying(self) -> Iterator[None]:
        self._in_flight.append(None)
        try:
            yield
        finally:
            self._in_flight.pop()

    def _replays(self, finished: int) -> tuple[int, int] | None:
        logged = self._config and self._config["observability_config"].get("cudagraph_metrics")
        probed = self._trace_files and self._trace_files.showed_graphs
        if self._in_flight or probed or not (self._log and logged):
            return None
        replays = self._log.replays(finished, self.connection.timeout)
        if replays is None:  # it logs no statistics, as with several API servers, so do not wait again
            self._log = None
        return replays

    @cached_property
    def _config(self) -> dict[str, Any] | None:
        """The server's whole configuration. None unless it runs with VLLM_SERVER_DEV_MODE=1."""
        try:
            return dict(self._web.get("/server_info?config_format=json")["vllm_config"])
        except Refused:
            return None

    def _discover(self, card: dict[str, Any], tokenizer: Tokenizer | None, hit_length: int) -> Dialect:
        """A server that says it caches is held to that, even if the probing prompt never hits."""
        dialect = super()._discover(card, tokenizer, hit_length)
        caches = dialect.counts_hits and self._config and self._config["cache_config"]["enable_prefix_caching"]
        return replace(dialect, honoured=dialect.honoured | {"cache_salt"}) if caches else dialect

    def _hit_length(self) -> int:
        """More than two blocks: a hybrid model's hold hundreds of tokens, and a drafter may cost a hit its last."""
        block = self._config["cache_config"]["block_size"] if self._config else 0
        return max(super()._hit_length(), 2 * block + 2)

    def _tokenizer_folder(self, card: dict[str, Any], required: bool) -> Path:
        own = self._config["model_config"]["tokenizer"] if self._config else card["root"]
        return served_tokenizer(self.connection, own)


class GraphLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._start = path.stat().st_size
        """Where this server's output begins. Earlier servers wrote to the same file."""

    def replays(self, finished: int, timeout: float) -> tuple[int, int] | None:
        """All replays and the padded ones, once the log tells of `finished` requests. None if it never does.

        Only full graphs count. Piecewise ones also serve prefill, whose padding says nothing about decoding.
        """
        deadline = time.monotonic() + min(timeout, PATIENCE)
        while not _complete(text := self._text(), finished):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.02)
        rows = [(int(padding), int(count)) for padding, kind, count in _ROW.findall(text) if kind == "FULL"]
        return sum(count for _, count in rows), sum(count for padding, count in rows if padding)

    def _text(self) -> str:
        with self._path.open("rb") as file:
            file.seek(self._start)
            return file.read().decode(errors="replace")


def _complete(text: str, finished: int) -> bool:
    """Whether the log covers `finished` requests. An idle line must follow, as each table comes after its line."""
    lines = [(engine, int(count)) for engine, count in _STATS.findall(text)]
    return sum(count for _, count in lines) >= finished and not any(dict(lines).values())
