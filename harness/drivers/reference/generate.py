"""Greedy outputs in bulk from the reference engine, with no drafter and no trace."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from specparity.engine.engine import Engine
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.requests import Request, Tokens
from specparity.engine.settings import Settings


def generate_greedily(
    folder: Path, settings: Settings, requests: Sequence[Request], lookahead: int, on_step: Callable[[int], None]
) -> list[tuple[Tokens, Tokens]]:
    """Each request's output, and the `lookahead` tokens after it."""
    checkpoint = Checkpoint(folder)
    # The lookahead may pass the end of the model's context.
    checkpoint.config["max_position_embeddings"] = settings.max_model_len
    engine = Engine(settings, checkpoint, None)

    def run(batch: Sequence[Request]) -> dict[str, Tokens]:
        # A batch is padded to its longest prompt, so like lengths go together.
        for request in sorted(batch, key=lambda request: len(request.prompt)):
            engine.submit(request)
        while engine.busy:
            engine.step()
            on_step(engine.steps)
        return {request.id: engine.output(request.id).tokens for request in batch}

    tokens = run([replace(one, max_new_tokens=one.max_new_tokens + lookahead) for one in requests])
    ends = {one.id: min(len(tokens[one.id]), one.max_new_tokens) for one in requests}
    past_stops = [
        Request(one.id, one.prompt + tokens[one.id], missing, ignore_eos=True)
        for one in requests
        if (missing := ends[one.id] + lookahead - len(tokens[one.id]))
    ]
    for name, more in run(past_stops).items():
        tokens[name] += more
    return [(tokens[name][:end], tokens[name][end:]) for name, end in ends.items()]
