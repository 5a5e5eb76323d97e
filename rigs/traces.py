"""Record what a live server's probe writes for three short requests. The tests hold that to the oracle."""

import argparse
import gzip
import json
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario
from specparity.harness.core.options import Options
from specparity.harness.core.validation import without_defaults
from specparity.harness.core.verdicts import Deferred
from specparity.harness.drivers.served.config import load_config
from specparity.harness.drivers.served.driver import play
from specparity.harness.drivers.served.pool import ServerPool
from specparity.harness.prompts.tiny import tiny_prompts

SCHEMA = 1
SCENARIO = Scenario.together(
    *(Request(f"r{n}", prompt[:4], 6 + n, ignore_eos=True) for n, prompt in enumerate(tiny_prompts().revealing[:3]))
)
NAMES = {request.id: request.id for request in SCENARIO.requests}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rigs.traces", description=__doc__)
    parser.add_argument("config", type=Path, help="a ready configuration")
    parser.add_argument("folder", type=Path, help="such as tests/traces")
    parser.add_argument("--topk", type=int, default=1)
    args = parser.parse_args()
    config = load_config(Options(config=args.config))
    settings = replace(config.settings, topk=args.topk)
    with closing(ServerPool(config, baseline_optional=True)) as pool:
        with suppress(Deferred):
            pool.candidate(settings)
        pool.next_turn()
        server = pool.candidate(settings)
        outputs, info = play(server, settings, SCENARIO, NAMES).outputs, server.info
        server.client.trace(list(NAMES))
        (file,) = Path(str(server.client.connection.trace)).glob("trace-*.jsonl")
        lines = [
            line for line in file.read_text("utf-8").splitlines() if json.loads(line).get("request", "r0") in NAMES
        ]
    answers = {id: without_defaults(replace(output, reproduce=None)) for id, output in outputs.items()}
    head = json.dumps({"schema": SCHEMA, "settings": without_defaults(settings), "outputs": answers})
    text = "".join(f"{line}\n" for line in (head, *lines))
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / f"{info.name}-{info.version}-{info.device}.jsonl.gz").write_bytes(
        gzip.compress(text.encode(), mtime=0)
    )


if __name__ == "__main__":
    main()
