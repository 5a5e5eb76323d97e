"""What a probe costs a server, and whether it changes any answer: `python -m benchmarks.probe READY_CONFIGURATION`."""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.clients.threads import results, started
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import Deferred
from specparity.harness.drivers.served.config import load_config
from specparity.harness.drivers.served.driver import play
from specparity.harness.drivers.served.pool import ServerPool
from specparity.harness.prompts.tiny import tiny_prompts

BATCH = 8


def start(pool: ServerPool, settings: Settings) -> CheckedClient:
    with suppress(Deferred):
        pool.candidate(settings)
    pool.next_turn()
    return pool.candidate(settings)


def timed(server: CheckedClient, settings: Settings, requests: list[Request]) -> tuple[float, list[object]]:
    """The seconds until all are answered, and their tokens and counts. Reading the trace is not timed."""
    names = {f"{request.id}-{time.monotonic_ns()}": request.id for request in requests}
    began = time.perf_counter()
    outputs = play(server, settings, Scenario.together(*requests), names).outputs
    seconds = time.perf_counter() - began
    if server.client.connection.trace:
        server.client.trace(list(names))  # It raises if the probe has switched itself off.
    return seconds, [(output.tokens, output.acceptance) for output in outputs.values()]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.probe", description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--topk", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=16)
    args = parser.parse_args()
    configs = [load_config(Options(config=args.config, observe=level)) for level in ("outputs", "probe")]
    settings = replace(configs[0].settings, topk=args.topk)
    prompts = tiny_prompts().revealing * BATCH * args.rounds
    requests = [Request(f"r{n}", prompt, args.tokens, ignore_eos=True) for n, prompt in enumerate(prompts)]
    same = True
    with ExitStack() as stack:
        pools = [stack.enter_context(closing(ServerPool(config, baseline_optional=True))) for config in configs]
        servers = results([started(partial(start, pool, settings)) for pool in pools])
        for size in (1, BATCH):
            batches = [requests[n * size :][:size] for n in (0, *range(args.rounds))]
            pairs = [[timed(server, settings, batch) for server in (*servers, servers[0])] for batch in batches][1:]
            ratios = sorted(probed[0] / bare[0] for bare, probed, _ in pairs)
            equal, repeated = (
                sum(one == other for runs in pairs for one, other in zip(runs[0][1], runs[rival][1], strict=True))
                for rival in (1, 2)
            )
            print(
                f"batch {size}: {statistics.median(ratios):.2f} times as long ({ratios[0]:.2f} to {ratios[-1]:.2f}), "
                f"from {statistics.median(bare[0] for bare, *_ in pairs) * 1000:.0f} ms; "
                f"{equal} of {size * args.rounds} requests have the same tokens and counts, "
                f"and {repeated} when the server without the probe runs them again"
            )
            # Requests that arrive together are batched by chance, which moves their rounding.
            same &= size > 1 or equal == args.rounds
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
