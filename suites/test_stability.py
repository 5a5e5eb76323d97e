"""What replay files and goldens leave unsaid means the same in every release of the reference engine."""

from dataclasses import asdict

from specparity.harness import (
    Abort,
    Acceptance,
    Evict,
    Evidence,
    LoadAdapter,
    Request,
    Sampling,
    Scenario,
    Settings,
    Submit,
    UnloadAdapter,
    Upkeep,
    Wait,
    assert_same_tokens,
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
    """A script that ends early hands over to the seed, whatever the lengths of its neighbours' scripts."""
    prompt, seeds = workloads.prompts.repetitive[0], (0, 7, -3, 2**62 + 5, 2**63 + 1)

    def scripted(count):
        lengths = dict(zip(seeds, (count, count, count // 2, count // 4, 0), strict=True))
        scripts = {seed: tuple(draws(seed, len(prompt) + n) for n in range(lengths[seed])) for seed in seeds}
        samplings = [Sampling(1.5, seed=seed, draws=script) for seed, script in scripts.items()]
        requests = [Request(f"r{one.seed}", prompt, 14, sampling=one, ignore_eos=True) for one in samplings]
        return serve(Scenario.together(*requests), topk=4)

    assert_same_tokens(scripted(0), scripted(12))
    require(Evidence.SAMPLED_DRAFTS_ACCEPTED)


def test_defaults(serve):
    request = Request("r", (5, 6, 7), 2)
    events = (LoadAdapter("a", "lora_a"), Submit(request), Wait(1), Abort("r"), UnloadAdapter("a"), Evict("target"))
    run = serve(Scenario(events), drafter=None)
    assert run.stories["r"].step_of(3) == 1 and run.trace.events[0].step == 0, "step 0 is start-up"
    assert len({run.settings, run.settings.shape, Scenario(events), *run.outputs.values()}) == 4, "records are values"
    assert len({Upkeep("flush"), Upkeep("flush")}) == 1
    assert {name: value for name, value in asdict(Settings()).items() if value is True} == dict.fromkeys(
        ("lora_specialization", "prefix_cache", "strict"), True
    )
    assert (Settings().max_num_seqs, Settings().max_lora_rank, events[-1].keep) == (8, 8, 0)
    assert not (request.ignore_eos or request.prompt_logprobs or Settings().as_bare().prefix_cache)
    assert [Settings(page_size=size).state_interval for size in (1, 3, 16)] == [8, 24, 16]
    assert [Settings(topk=topk, num_steps=4).shape.num_draft_tokens for topk in (1, 2, 8)] == [5, 10, 10]
    assert [Settings(max_num_seqs=n).capture_sizes for n in (1, 8, 9)] == [(1,), (1, 2, 4, 8), (1, 2, 4, 8, 9)]
    assert [one.repeatable for one in (Sampling(), Sampling(1.0), Sampling(1.0, seed=0))] == [True, False, True]
    assert Acceptance(2, histogram=(1, 0, 1)).steps_by_count == Acceptance(2, per_step=(2, 0)).steps_by_count
