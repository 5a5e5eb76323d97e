"""Workloads that shape the batch."""

from itertools import cycle

from specparity.engine.requests import Sampling
from specparity.engine.scenario import Abort, Scenario, Wait
from specparity.harness.workloads.builder import REPEATING_ADAPTER, Builder


def short(make: Builder) -> Scenario:
    """Up to eight short prompts, submitted together."""
    return make.scenario(
        make.requests("short", (*make.prompts.short, make.prompts.repetitive[0])[-8:], make.ample(0.6))
    )


def long(make: Builder) -> Scenario:
    """The long prompts, submitted together. They ignore EOS, as a chat model would end most of them at once."""
    prompts = (*make.prompts.long, make.prompts.repetitive[0])
    return make.scenario(make.requests("long", prompts, make.ample(0.8), ignore_eos=True))


def odd(make: Builder) -> Scenario:
    """The unusual prompts, submitted together."""
    return make.scenario(make.requests("odd", (*make.prompts.odd, make.prompts.repetitive[0]), 0.4))


def concurrent(make: Builder) -> Scenario:
    """Requests that arrive in three waves while others run, and finish at different times."""
    prompts = (*make.prompts.repetitive, make.prompts.long[0], *make.prompts.short[:4])
    shares = cycle((0.8, 0.4, 0.6, 1.0))
    requests = [make.request(f"r{n}", prompt, next(shares)) for n, prompt in enumerate(prompts)]
    return make.scenario(requests[:3], Wait(2), requests[3:6], Wait(1), requests[6:])


def wide(make: Builder) -> Scenario:
    """A batch of 32 requests, of which some have the same prompt and so race to cache the same blocks."""
    return make.scenario(make.requests("r", make.some(32), ignore_eos=True))


def tide(make: Builder) -> Scenario:
    """The batch grows by one request a step, shrinks from its end and from its front, and grows again."""
    shares = (0.5, 0.9, 0.8, 0.7, 0.5, 0.4, 0.3, 0.2)
    requests = [
        make.request(f"r{n}", prompt, share, ignore_eos=True)
        for n, (prompt, share) in enumerate(zip(make.some(len(shares)), shares, strict=True))
    ]
    late = make.requests("late", make.prompts.repetitive[:2], 0.2, ignore_eos=True)
    return make.scenario(*((request, Wait(1)) for request in requests), Wait(6), late)


def mixed(make: Builder) -> Scenario:
    """Logprobs, LoRA, a constraint, an abort, sampling and penalties in one run, with prefixes to reuse."""
    document, brief, ask = make.prompts.long[0], make.some(4), make.request
    adapted, repeating = (name if name in make.info.adapters else None for name in ("lora_a", REPEATING_ADAPTER))
    penalties = Sampling(repetition_penalty=1.3, frequency_penalty=0.4)
    return make.scenario(
        ask("document", document, 0.5, adapter=None, logprobs=2),
        ask("repeating", brief[1], 0.5, adapter=repeating, ignore_eos=True),
        ask("constrained", brief[0], 0.5, adapter=adapted, constraint=make.grammar(1)),
        ask("abandoned", brief[2], 1.0, adapter=None, ignore_eos=True),
        Wait(4),
        Abort("abandoned"),
        ask("sampled", brief[3], 0.4, adapter=None, sampling=Sampling(0.8, top_k=20, top_p=0.95, seed=7)),
        Wait(4),
        ask("fork", document[:32] + brief[0], 0.3, adapter=None, sampling=penalties),
        ask("again", document[:35], 0.2, adapter=None, constraint=make.grammar()),
    )
