"""What replay files and goldens leave unsaid means the same in every release of the reference engine."""

from dataclasses import asdict

from specparity.harness import (
    Abort,
    Evict,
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

WORD = 2**64
GAMMA = 0x9E3779B97F4A7C15


def mixed(x):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ x >> shift) * factor % WORD
    return x


def draws(seed, position):
    """SplitMix64, started from the mixed seed, gives each position two numbers."""
    start = mixed(seed % 2**63)
    return tuple((mixed((start + (2 * position + n) * GAMMA) % WORD) >> 11) / 2**53 for n in (1, 2))


def test_a_seed_stands_for_fixed_draws(serve, require, workloads):
    prompt, seeds = workloads.prompts.repetitive[0], (0, 7, -3, 2**62 + 5, 2**63 + 1)
    samplings = [Sampling(1.5, seed=seed) for seed in seeds]
    for seed in seeds:  # A script that ends early hands over to the seed.
        samplings.append(Sampling(1.5, seed=seed, draws=tuple(draws(seed, len(prompt) + n) for n in range(12))))
    requests = [Request(f"r{n}", prompt, 14, sampling=one, ignore_eos=True) for n, one in enumerate(samplings)]
    tokens = [output.tokens for output in serve(Scenario.together(*requests), topk=4).outputs.values()]
    assert tokens[: len(seeds)] == tokens[len(seeds) :]
    require(Evidence.SAMPLED_DRAFTS_ACCEPTED)


def test_defaults(serve):
    request = Request("r", (5, 6, 7), 2)
    events = (LoadAdapter("a", "lora_a"), Submit(request), Wait(1), Abort("r"), UnloadAdapter("a"), Evict("target"))
    run = serve(Scenario(events), drafter=None)
    assert run.stories["r"].step_of(3) == 1, "step 0 is start-up"
    assert len({run.settings, run.settings.shape, Scenario(events), *run.outputs.values()}) == 4, "records are values"
    assert {name: value for name, value in asdict(Settings()).items() if value is True} == dict.fromkeys(
        ("lora_specialization", "prefix_cache", "strict"), True
    )
    assert (Settings().max_num_seqs, Settings().max_lora_rank, events[-1].keep) == (8, 8, 0)
    assert not (request.ignore_eos or request.prompt_logprobs or Settings().as_bare().prefix_cache)
    assert [Settings(page_size=size).state_interval for size in (1, 3, 16)] == [8, 24, 16]
    assert [Settings(topk=topk, num_steps=4).shape.num_draft_tokens for topk in (1, 2, 8)] == [5, 10, 10]
    for fields, sizes in [
        ({"max_num_seqs": 1}, (1,)),
        ({"max_num_seqs": 8}, (1, 2, 4, 8)),
        ({"max_num_seqs": 9}, (1, 2, 4, 8, 9)),
        ({"max_num_seqs": 2, "graph_sizes": (9, 1, 3)}, (1, 3, 9)),
        ({"max_num_seqs": 2, "graph_sizes": (9, 1, 3), "max_num_batched_tokens": 23}, (1, 2)),
    ]:
        assert Settings(**fields).capture_sizes == sizes
