"""SGLang's server, through `/generate`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from specparity.engine.requests import Acceptance, Output, Request
from specparity.engine.settings import OWN_DRAFTER
from specparity.harness.clients.boundaries import model_boundaries, stated_boundaries
from specparity.harness.clients.calls import Call, fresh_cache
from specparity.harness.clients.client import WHOLE_CACHES, Client, Connection, Passes, not_neutral
from specparity.harness.clients.openai import routes
from specparity.harness.clients.openai.client import comparable_text, served_tokenizer
from specparity.harness.clients.parameters import passed_on
from specparity.harness.clients.queries import Answer, Query
from specparity.harness.clients.web import Web, counter_total
from specparity.harness.core.features import (
    QUERY_BEFORE_ROOT,
    REPETITION_LAST,
    REPETITION_SKIPS_PROMPT,
    EngineInfo,
    Feature,
)
from specparity.harness.core.verdicts import EngineError, Unsupported
from specparity.harness.prompts import FolderTokenizer

BUNDLED_DRAFTERS: dict[str, tuple[str, dict[str, Any] | None]] = {
    "eagle": ("EAGLE", {}),
    # SGLang refuses the head's short context, and names the layers whose outputs the head reads.
    "eagle3": (
        "EAGLE3",
        {"max_position_embeddings": 4096, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}},
    ),
    "draft_model": ("STANDALONE", None),
    OWN_DRAFTER: ("STANDALONE", None),
}
"""For `specparity models`: each drafter's algorithm, and what its own copy's config.json must say, if it needs one."""
_DRAFTERS = {
    None: None,
    "EAGLE": "eagle",
    "EAGLE3": "eagle3",
    "STANDALONE": "draft_model",
    "DFLASH": "dflash",
    "DSPARK": "dspark",
    "FROZEN_KV_MTP": "mtp",
}
"""The algorithms whose shape is that of `Settings`."""
_FROM_THE_TARGET = {"STANDALONE": OWN_DRAFTER, "EAGLE": "mtp"}
"""The drafter when its checkpoint is the target's. SGLang reports NEXTN as EAGLE."""
_NEUTRAL = {
    "speculative_adaptive": (False,),
    "speculative_token_map": (),
    "speculative_draft_window_size": (),
    "speculative_accept_threshold_single": (1.0,),
    "speculative_accept_threshold_acc": (1.0,),
    "speculative_draft_kv_cache_dtype": WHOLE_CACHES,
    "kv_cache_dtype": WHOLE_CACHES,
    "speculative_algorithm": tuple(_DRAFTERS),
}
"""Settings that change acceptance, with the values beside None that do not."""
_BACKENDS = {"torch_native": "torch", "triton": "triton"}
_HINTS = {
    Feature.SAMPLING: "a GPU, as a sampled request ends a CPU server that speculates",
    Feature.LORA: "--lora-paths NAME=FOLDER",
    Feature.SEED: "--enable-deterministic-inference",
    Feature.GRAPHS: "--enable-metrics",
    Feature.UPKEEP: "--allow-flush",
}
_PASSES = "sglang:cuda_graph_passes_total"
_STATE_CHUNK = 64


class SGLangClient(Client):
    features = frozenset(
        Feature(name)
        for name in ("acceptance", "prefix_cache", "abort", "stop_tokens", "stop_strings", "logprobs", "penalties")
    ) | {Feature.PROMPT_LOGPROBS, Feature.SAMPLING}
    probe = ("sglang.srt.plugins", Path(__file__).with_name("probe.py"))
    refusals = (
        "chunked_prefill_size must be divisible by page_size",
        "LoRA is only compatible with",
        "LoRA with EAGLE/NEXTN/EAGLE3 speculative decoding does not support",
        "Pipeline parallelism is not compatible with",
        "Pipeline parallelism currently only supports",
        "PP + speculative decoding (MTP) is only supported",
        "speculative_eagle_topk > 1 with page_size > 1 is only supported",
        "only supports topk = 1",
        "extra_buffer requires platform support",
    )

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._web = Web(connection)

    def describe(self) -> EngineInfo:
        said = self._web.get("/server_info")
        # The scheduler may have changed what the launcher decided.
        server = self._server = said | said["internal_states"][0]
        folder = served_tokenizer(self.connection, server["tokenizer_path"])
        self._tokenizer = FolderTokenizer(folder)
        hybrid = server.get("uses_mamba_radix_cache")
        boundaries = model_boundaries(folder) | stated_boundaries(
            block=server["page_size"],
            chunk=server["chunked_prefill_size"],
            state_page=hybrid and server.get("mamba_track_interval"),
            shortest_hit=hybrid and _shortest_hit(server),
            drafter_window=server.get("speculative_draft_window_size"),
        )
        sizes = {*(server["decode_cuda_graph_bs"] or ()), server.get("max_running_requests")}
        upkeep = ("flush", "pause", *(("sleep",) if server.get("enable_memory_saver") else ()), "reload")
        adapters = tuple(card["id"] for card in self._web.get("/v1/models")["data"] if card["parent"])
        offered = {
            Feature.LORA: adapters,
            Feature.PREFIX_CACHE: not server["disable_radix_cache"],
            Feature.SEED: server["enable_deterministic_inference"],
            Feature.SAMPLING: server["device"] != "cpu" or not server["speculative_algorithm"],
            Feature.ROUTES: True,
            Feature.UPKEEP: self.connection.may_flush,
        }
        return EngineInfo(
            "sglang",
            said["version"],
            server["model_path"],
            self.features - offered.keys() | {feature for feature, there in offered.items() if there},
            None if server["dtype"] == "auto" or server["quantization"] else server["dtype"],
            self._tokenizer.eos_tokens,
            _HINTS,
            adapters,
            identity={"model": PurePath(server["model_path"]).name.lower()},
            context=server["max_req_input_len"],
            device=server["device"],
            logprobs_after_penalties=True,
            logprobs_after_temperature=True,
            top_p_before_top_k=True,
            drafts_follow_sampling=server["speculative_algorithm"] == "DSPARK"
            or bool(server.get("speculative_use_rejection_sampling")),
            penalty_conventions=frozenset({REPETITION_SKIPS_PROMPT, REPETITION_LAST}),
            head_conventions=frozenset({QUERY_BEFORE_ROOT}),
            boundaries=boundaries,
            batch_sizes=tuple(sorted(filter(None, sizes))),
            parameters=routes.parameters(self._web),
            upkeep=upkeep if self.connection.may_flush else (),
        )

    def tokenizer(self) -> FolderTokenizer:
        return self._tokenizer

    def generate(self, call: Call) -> Output:
        body = self._body(call)
        with self._web.answer("/generate", body) as reply:
            return self._output(call.request, reply, body)

    def abandon(self, call: Call, after: int) -> Output:
        body = self._body(call) | {"stream": True}
        reproduce, tokens = self._web.curl("/generate", body), list[int]()
        with self._web.events("/generate", body) as events:
            for event in events:
                tokens = [*(tokens if self._server["incremental_streaming_output"] else ()), *event["output_ids"]]
                if event["meta_info"]["finish_reason"]:
                    return replace(self._output(call.request, event | {"output_ids": tokens}, body), text=None)
                if len(tokens) >= after:
                    return Output(tuple(tokens), "abort", reproduce=reproduce)
        raise EngineError(f"the stream ended without a last event\n  request:  {reproduce}")

    def answer(self, query: Query) -> Answer:
        always = {"model": self._server["served_model_name"], **self.connection.args}
        return routes.answer(self._web, query, "sglang", always)

    def upkeep(self, kind: str) -> None:
        """Its sleep keeps the weights, as it has no copy to restore them from."""
        memory = {"tags": ["kv_cache"]}
        calls: dict[str, list[tuple[str, dict[str, Any]]]] = {
            "flush": [("/flush_cache?timeout=10", {})],
            "pause": [("/pause_generation", {"mode": "retract"}), ("/continue_generation", {})],
            "sleep": [("/release_memory_occupation", memory), ("/resume_memory_occupation", memory)],
            "reload": [("/update_weights_from_disk", {"model_path": self._server["model_path"]})],
        }
        for path, body in calls[kind]:
            self._web.tell(path, body)

    def stated(self) -> Mapping[str, Any]:
        server, target = self._server, PurePath(self._server["model_path"])
        algorithm, graphs = server["speculative_algorithm"], server["cuda_graph_config"]["decode"]["backend"]
        stated = {
            "page_size": server["page_size"],
            "graphs": graphs != "disabled" and bool(server["decode_cuda_graph_bs"]),
            "overlap": not server["disable_overlap_schedule"],
            "chunk_size": size if (size := server["chunked_prefill_size"]) > 0 else None,
            "prefix_cache": not server["disable_radix_cache"],
            "max_total_tokens": server["max_total_num_tokens"],
            "backend": _BACKENDS.get(server["attention_backend"], "fused"),
            **{name: server[f"{name}_size"] for name in ("tp", "pp", "dp")},
        }
        if algorithm in _DRAFTERS:
            stated["drafter"] = _DRAFTERS[algorithm]
        if algorithm in _FROM_THE_TARGET and PurePath(server["speculative_draft_model_path"] or target) == target:
            stated["drafter"] = _FROM_THE_TARGET[algorithm]
        if algorithm in ("DFLASH", "DSPARK"):  # it calls a whole block one step
            nodes = server["speculative_num_draft_tokens"]
            stated |= {"topk": 1, "num_steps": nodes - 1, "num_draft_tokens": nodes}
        elif stated.get("drafter"):
            stated["topk"] = server["speculative_eagle_topk"]
            stated |= {name: server[f"speculative_{name}"] for name in ("num_steps", "num_draft_tokens")}
        return stated

    def acceptance_settings(self) -> Mapping[str, Any]:
        inherited = {"speculative_draft_model_quantization": (self._server["quantization"],)}
        return not_neutral(self._server, _NEUTRAL | inherited)

    def passes(self) -> Passes | None:
        """The counters from `/metrics`. They cover the target's passes, and neither the drafter's nor padding."""
        if not self._server["enable_metrics"]:
            return None
        page = self._web.text("/metrics")
        total, graphed = (
            counter_total(page, _PASSES, label) for label in ('mode="decode_', 'mode="decode_cuda_graph"')
        )
        return Passes(total, graphed, preempted=counter_total(page, "sglang:num_retracted_requests_total"))

    def close(self) -> None:
        self._web.close()

    def _body(self, call: Call) -> dict[str, Any]:
        """The body of a request. It names every sampling value, so that the checkpoint's defaults play no part."""
        request, sampling = call.request, call.request.sampling
        if request.ignore_eos and request.stop_tokens:
            raise Unsupported("SGLang ignores stop tokens when it ignores EOS")
        parameters: dict[str, Any] = {
            "max_new_tokens": request.max_new_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }
        if sampling.seed is not None:
            parameters["sampling_seed"] = sampling.seed
        if request.ignore_eos:
            parameters["ignore_eos"] = True
        body: dict[str, Any] = {
            "input_ids": request.prompt,
            "sampling_params": parameters | passed_on(request, "sglang"),
            "cache_salt": call.cache or fresh_cache(),
        }
        if call.id:
            body["rid"] = call.id
        if call.adapter:
            body["lora_path"] = call.adapter
        if request.logprobs is not None or request.prompt_logprobs:
            body |= {"return_logprob": True, "top_logprobs_num": request.logprobs or 0}
            body |= {"logprob_start_len": 0} if request.prompt_logprobs else {}
        return body | dict(self.connection.args)

    def _output(self, request: Request, reply: dict[str, Any], body: dict[str, Any]) -> Output:
        meta, tokens = reply["meta_info"], tuple(reply["output_ids"])
        output = Output(
            tokens,
            meta["finish_reason"]["type"],
            comparable_text(reply["text"], request, tokens, self._tokenizer.decode(tokens)),
            cached_tokens=meta["cached_tokens"],
            acceptance=Acceptance(
                meta.get("spec_num_correct_drafts", 0),
                meta.get("spec_num_proposed_drafts", 0),
                histogram=tuple(bins) if (bins := meta.get("spec_correct_drafts_histogram")) else None,
            ),
            reproduce=self._web.curl("/generate", body),
        )
        if request.logprobs is not None:
            rows = meta["output_top_logprobs"] if request.logprobs else [()] * len(tokens)
            tops = tuple(tuple((token, score) for score, token, _ in row) for row in rows)
            output = replace(output, logprobs=_scores(meta["output_token_logprobs"]), top_logprobs=tops)
        if request.prompt_logprobs:
            output = replace(output, prompt_logprobs=_scores(meta["input_token_logprobs"][1:]))
        return output


def _scores(entries: list[Any]) -> tuple[float, ...]:
    return tuple(score for score, _, _ in entries)


def _shortest_hit(server: Mapping[str, Any]) -> int | None:
    """A prefill saves a hybrid's state only after a whole chunk of its kernel, so under smaller chunks nothing hits."""
    return server["max_req_input_len"] if 0 < server["chunked_prefill_size"] < _STATE_CHUNK else None
