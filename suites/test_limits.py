"""What just fits is served, and one step further is refused with its cause."""

import math

from specparity.harness import (
    Abort,
    Automaton,
    Evidence,
    LoadAdapter,
    Request,
    Sampling,
    Scenario,
    Settings,
    Submit,
    UnloadAdapter,
    Wait,
)

LARGEST = {
    "num_steps": 32,
    "topk": 32,
    "page_size": 4096,
    "chunk_size": 2**20,
    "max_num_seqs": 4096,
    "max_model_len": 2**20,
    "max_total_tokens": 2**26,
    "max_loras": 64,
    "max_lora_rank": 512,
    "tp": 16,
    "pp": 16,
    "dp": 16,
}
PROMPT = (5, 6, 7)
BRIEF = Scenario.together(Request("r", PROMPT, 2))


class Counting:
    """A grammar that allows token 0, which counts, and token 1, which does not."""

    def __init__(self, states):
        self.states = states

    def start(self):
        return "0"

    def allowed(self, state):
        return {1: state, 0: str((int(state) + 1) % self.states)}


def test_ranges_of_settings(refused):
    ranges = [(name, 1, most, {}) for name, most in LARGEST.items()]
    ranges.append(("max_num_batched_tokens", 1, 2**22, {"drafter": None, "max_num_seqs": 1}))
    ranges.append(("num_draft_tokens", 2, 256, {"num_steps": 1, "topk": 1}))
    for name, least, most, others in ranges:
        Settings(**others, **{name: least})
        Settings(**{"topk": 32} if name == "num_draft_tokens" else others, **{name: most})
        for value in (least - 1, most + 1, least + 0.5):
            with refused(f"{name}={value}"):
                Settings(**others, **{name: value})
    for fields, cause in [
        ({"drafter": "medusa"}, "drafter='medusa' is not one of eagle"),
        ({"graphs": 1}, "graphs=1 is not true or false"),
        ({"graph_sizes": (0, 2)}, "positive batch sizes"),
        ({"graph_sizes": ()}, "positive batch sizes"),
        ({"topk": 32, "num_draft_tokens": 257}, "num_draft_tokens=257"),
        ({"draft_config": (("rope_theta", 2**32),)}, "is not from 0 to 4294967295"),
        ({"draft_config": (("rope_theta", -1),)}, "is not from 0 to 4294967295"),
    ]:
        with refused(cause):
            Settings(**fields)
    Settings(draft_config=(("eos_token_id", 0), ("rope_theta", 2**32 - 1)))


def test_settings_that_rule_each_other_out(refused):
    tree, rows = {"num_steps": 4, "topk": 3}, {"max_num_seqs": 3, "topk": 5, "num_draft_tokens": 4}
    for others, name, possible, impossible, cause in [
        (tree, "num_draft_tokens", 5, 4, "cannot hold the root"),
        (tree, "num_draft_tokens", 5, 2, "cannot hold the root"),
        (tree, "num_draft_tokens", 31, 32, "give only 31 nodes"),
        ({"drafter": "pard"}, "topk", 1, 2, "chains only"),
        ({"backend": "triton"}, "dtype", "float32", "float64", "no float64"),
        ({"tp": 3, "pp": 5}, "dp", 1, 2, "30 is more than 16 ranks"),
        (rows, "max_num_batched_tokens", 15, 14, "15 rows of a full step"),
        (tree, "max_num_batched_tokens", 80, 79, "80 rows of a full step"),
    ]:
        Settings(**others, **{name: possible})
        with refused(cause):
            Settings(**others, **{name: impossible})


def test_ranges_of_requests(refused):
    tiny, almost_one = math.nextafter(0.0, 1.0), math.nextafter(1.0, 0.0)
    for name, possible, impossible, cause in [
        ("temperature", 0.0, -tiny, "is negative"),
        ("top_k", 1, 0, "keeps no token"),
        ("top_p", tiny, 0.0, "outside (0, 1]"),
        ("top_p", 1.0, 1.01, "outside (0, 1]"),
        ("repetition_penalty", tiny, 0.0, "not positive"),
        ("frequency_penalty", -2.0, math.inf, "not a finite number"),
        ("draws", ((0.0, almost_one),), ((-tiny, 0.5),), "[0, 1)"),
        ("draws", ((almost_one, 0.0),), ((0.5, 1.0),), "[0, 1)"),
    ]:
        Sampling(**{name: possible})
        with refused(cause):
            Sampling(**{name: impossible})
    least = {"id": "r", "prompt": (0,), "max_new_tokens": 1, "stop_strings": (" ",), "logprobs": 0}
    Request(**least)
    for fields, cause in [
        ({"prompt": ()}, "empty prompt"),
        ({"max_new_tokens": 0}, "max_new_tokens=0"),
        ({"stop_strings": ("a", "")}, "empty stop string"),
        ({"logprobs": -1}, "logprobs=-1"),
    ]:
        with refused(cause):
            Request(**least | fields)


def test_events_out_of_order(refused):
    request, load = Request("r", PROMPT, 1, "a"), LoadAdapter("a", "lora_a")
    for events, cause in [
        ((load, Submit(request), Submit(request)), "submitted 2 times"),
        ((load, Abort("r"), Submit(request)), "aborted but not submitted"),
        ((load, UnloadAdapter("a"), Submit(request)), "not loaded"),
        ((UnloadAdapter("a"),), "unloaded but not loaded"),
    ]:
        with refused(cause):
            Scenario(events)
    for possible, impossible in [(0, -0.5), (3600, 3600.5)]:
        Wait(1, seconds=possible)
        with refused("is not from 0 to 3600"):
            Wait(1, seconds=impossible)


def test_sizes_of_grammars(refused):
    assert Automaton.of(Counting(1)).edges == (((0, 0), (1, 0)),)
    assert Automaton.of(Counting(1024)).edges == tuple(((0, (n + 1) % 1024), (1, n)) for n in range(1024))
    with refused("more than 1024 states"):
        Automaton.of(Counting(1025))
    for edges, cause in [
        ((), "not 0"),
        ((((0, 0),),) * 1025, "not 1025"),
        (((),), "allows no token"),
        ((((-1, 0),),), "negative token"),
        ((((0, -1),),), "leads to no state"),
        ((((0, 1),),), "leads to no state"),
    ]:
        with refused(cause):
            Automaton(edges)


def test_ends_of_the_vocabulary(serve, refused, require, workloads):
    ends, hot = Automaton((((0, 0), (255, 0)),)), Sampling(5.0, top_k=256, seed=2**63 + 1)
    serve(
        Scenario.together(
            Request("ends", (0, 255), 6, constraint=ends, logprobs=256),
            Request("sampled", (255, 0), 6, constraint=ends, sampling=hot, logprobs=15),
            Request("one", PROMPT, 1),
            Request("counted", PROMPT, 9, constraint=Automaton((((4, 1),), ((5, 2),), ((6, 0),)))),
            Request("after", PROMPT, 3, constraint=ends),
            workloads.request("drafted", workloads.prompts.repetitive[0], 0.2),
        )
    )
    for fields, cause in [
        ({"prompt": (5, 256)}, "holds token [256], outside the vocabulary"),
        ({"prompt": (-1, 5, 300)}, "holds token [-1], outside the vocabulary"),
        ({"constraint": Automaton((((256, 0),),))}, "outside the vocabulary"),
        ({"logprobs": 257}, "more logprobs"),
        ({"options": (("min_p", "0.1"),)}, "options of another engine"),
    ]:
        with refused(cause):
            serve(Scenario.together(Request(**{"id": "r", "prompt": PROMPT, "max_new_tokens": 2} | fields)))
    require(Evidence.LOGPROBS, Evidence.CONSTRAINT_CHANGED_TOKEN)


def test_a_request_that_fills_the_engine(serve, refused, workloads):
    """A pool must also hold a step's nodes and drafts, and under overlap a further path."""
    prompt = workloads.prompts.repetitive[0]
    alone = Scenario.together(Request("r", prompt, 24 - len(prompt), ignore_eos=True))
    wide = {"topk": 8, "num_steps": 4, "num_draft_tokens": 6}
    for settings, beyond in [({}, 4 + 3), ({"overlap": True}, 4 + 3 + 4), (wide, 1 + 3 * 8), ({"drafter": None}, 2)]:
        serve(alone, max_total_tokens=24 + beyond, **settings)
        with refused(f"can never fit: it needs {24 + beyond} target pages of {23 + beyond}"):
            serve(alone, max_total_tokens=23 + beyond, **settings)
    longest = Scenario.together(Request("r", workloads.prompts.long[0][:39], 9))
    serve(longest, max_model_len=40, max_num_batched_tokens=40)
    with refused("its 39 tokens leave no room"):
        serve(longest, max_model_len=39)
    with refused("needs a chunk_size"):
        serve(longest, max_model_len=40, max_num_batched_tokens=39)


def test_what_the_models_rule_out(serve, refused):
    serve(BRIEF, drafter=None, max_model_len=4096, max_num_seqs=1)
    with refused("above the model's limit of 4096"):
        serve(BRIEF, drafter=None, max_model_len=4097)
    with refused("has rank 8, above max_lora_rank=7"):
        serve(Scenario((LoadAdapter("a", "lora_a"), *BRIEF.events)), drafter=None, max_lora_rank=7)
    for settings, cause in [
        ({"backend": "triton", "dtype": "float32"}, "needs device=cuda"),
        ({"attention": "nowhere:kernel"}, "names no module:function"),
        ({"tp": 3}, "tp=3 does not divide num_attention_heads=4"),
        ({"tp": 8}, "tp=8 does not divide num_attention_heads=4"),
        ({"dp": 3}, "dp=3 does not divide hidden_size=128"),
        ({"pp": 5}, "pp=5 is more than the 4 layers"),
        ({"pp": 4, "target": "hybrid"}, "without a recurrent layer"),
        ({"tp": 2, "graphs": True, "device": "cuda"}, "needs device=cpu"),
    ]:
        with refused(cause):
            serve(BRIEF, drafter=None, **settings)


def test_a_token_budget_that_runs_out(serve, require, workloads):
    """Before the last prompt of a step, and then with decodes in it. A larger one is warmed up by doubling."""
    prompts = [workloads.prompts.long[0][start:][: 21 + start] for start in range(4)]
    scenario = workloads.scenario(workloads.requests("r", prompts, 0.3))
    serve(scenario, chunk_size=8, max_num_seqs=4, max_num_batched_tokens=16)
    serve(scenario, max_model_len=43, max_num_seqs=4, max_num_batched_tokens=43)
    serve(scenario, drafter="ngram", warmup=True, max_model_len=75, max_num_seqs=4, max_num_batched_tokens=300)
    require(Evidence.FULL_BATCHES, Evidence.MIXED_STEPS, Evidence.WARMED_UP)
