"""The number of ranks changes nothing, all ranks agree at every step, and all issue the same collectives."""

from dataclasses import replace

import pytest

from specparity.harness import (
    Evidence,
    Feature,
    Sampling,
    Wait,
    assert_hits_are_whole,
    assert_matches_golden,
    assert_same_speculation,
    assert_same_tokens,
    listed,
)


@pytest.fixture(autouse=True)
def several_ranks(settings):
    if settings.num_ranks == 1:
        pytest.skip("the case needs a server that is started with flags for tp, pp or dp")


@listed(
    {"tp": 2, "topk": 4, "overlap": True},
    {"pp": 2, "topk": 4, "overlap": True, "drafter": "eagle3", "target": "hybrid", "chunk_size": 13},
    {"dp": 2, "topk": 4, "overlap": True, "page_size": 4, "chunk_size": 13},
    full=[
        {"tp": 2, "drafter": "dflash", "target": "hybrid", "strict": False},
        {"tp": 4, "topk": 4, "drafter": "draft_model", "target": "moe"},
        {"pp": 2, "drafter": "ngram", "target": "window"},
        {"pp": 4, "topk": 4, "drafter": "mtp", "target": "moe"},
        {"dp": 2, "drafter": "pard", "target": "hybrid"},
        {"dp": 4, "topk": 4, "target": "moe"},
        {"tp": 2, "pp": 2, "topk": 4, "overlap": True},
        {"tp": 2, "dp": 2, "topk": 4, "overlap": True},
        {"pp": 2, "dp": 2, "drafter": "dflash", "overlap": True},
        {"tp": 2, "pp": 2, "dp": 2, "topk": 4},
    ],
)
def test_ranks_equal_one(run, baseline, require, settings, workloads):
    """With adapters, sampling and reused prefixes in each batch, and with graphs where ranks have them: on a CPU."""
    graphs = settings.device == "cpu"
    sizes = (4,) if settings.dp == 1 else (1,)  # so that one replica replays while another runs eagerly
    spread = run(replace(settings, graphs=graphs, graph_sizes=sizes, max_num_seqs=4), workloads["mixed"])
    assert_same_speculation(spread, baseline(settings.as_bare(), workloads["mixed"]))
    assert_matches_golden(spread, "mixed")
    require(Evidence.CACHE_HITS, Evidence.REJECTED_DRAFTS, *[Evidence.REPLAYED_COLLECTIVES] * graphs)
    if settings.topk > 1:
        require(Evidence.OFF_FIRST_BRANCH)
    if graphs and workloads.info.adapters:
        require(Evidence.REPLAYS_WITH_ADAPTERS)


@listed({"tp": 2, "pp": 2, "drafter": "eagle3"}, {"pp": 3, "drafter": "draft_model"})
def test_more_than_two_ranks(serve, require, settings, workloads):
    """Only here do a rank's stage and shard differ, or does a stage stand between two others."""
    prompt, split = workloads.prompts.repetitive[0], {"tp": settings.tp, "pp": settings.pp}
    requests = [workloads.request(name or "base", prompt, 0.2, adapter=name) for name in (None, "lora_a")]
    serve(workloads.scenario(requests), drafter=settings.drafter, topk=2, **split)
    require(Evidence.ADAPTER_CHANGED_OUTPUT)


@listed({"tp": 2})
def test_ranks_in_processes(serve, settings, workloads):
    """Ranks are threads in the other cases. With a kernel of one's own they are processes, which meet over gloo."""
    request = workloads.request("r", workloads.prompts.repetitive[0], 0.2)
    serve(workloads.scenario(request), tp=settings.tp, attention="specparity.kernels.torch_backend:attention")


@listed({"tp": 2, "target": "moe", "drafter": "mtp"}, full=[{"pp": 2}, {"tp": 2, "pp": 2}])
def test_ranks_share_unseeded_draws(run, require, settings, workloads):
    prompt = workloads.prompts.repetitive[0]
    sampled = workloads.request("sampled", prompt, 0.3, sampling=Sampling(3.0, top_k=20), ignore_eos=True)
    run(settings, workloads.scenario(sampled, workloads.request("greedy", prompt, 0.3)))
    require(Evidence.SAMPLED)


@listed(
    {"pp": 2, "commit_policy": "per_conversation", "drafter": "mtp", "page_size": 4},
    full=[
        {"pp": 2, "commit_policy": "per_request", "drafter": "pard", "overlap": True},
        {"pp": 4, "commit_policy": "all_reusable", "page_size": 4, "overlap": True},
    ],
)
def test_stages_commit_by_policy(run, baseline, needs, require, settings, workloads):
    needs(Feature.PREFIX_CACHE, Feature.ORACLE)
    raced = run(replace(settings, chunk_size=8), workloads["racing"])
    if not raced.trace:
        assert_hits_are_whole(raced, baseline(replace(settings, drafter=None, pp=1), workloads["racing"]))
    require(Evidence.CACHE_HITS, Evidence.MIXED_STEPS)


@listed({"dp": 2, "drafter": "mtp"}, full=[{"dp": 4, "overlap": True}, {"tp": 2, "dp": 2, "drafter": "draft_model"}])
def test_replicas_keep_in_step(run, baseline, require, settings, workloads):
    """One is idle, reads a prompt or reaches the length limit while another decodes."""
    settings = replace(settings, max_model_len=48)
    early = workloads.request("early", workloads.prompts.repetitive[0][:16], max_new_tokens=12, ignore_eos=True)
    scenario = workloads.scenario(early, Wait(2), workloads["at_the_limit"].events)
    assert_same_tokens(run(settings, scenario), baseline(settings.as_plain(), scenario))
    require(Evidence.AT_LENGTH_LIMIT, Evidence.IDLE_STEPS, Evidence.UNEQUAL_PHASES)
