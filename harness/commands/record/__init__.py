"""Store an engine's outputs, logprobs, noise and acceptance, to judge its next release against."""

import argparse
import sys
from pathlib import Path

from specparity.harness.core.options import add_flags, options_from
from specparity.harness.core.text import one_line
from specparity.harness.core.verdicts import EngineError, NotExercised, Status, Unsupported

DEFAULT_FILE = Path("recording.json")
_OF_THE_SERVERS = ("engine", "baseline", "candidate", "candidate_args", "config", "allow_flush", "timeout", "logs")
_OF_THE_OUTPUTS = ("model", "device", "dtype", "precision", "prompts", "seed", "full")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("output", nargs="?", type=Path, default=DEFAULT_FILE, metavar="FILE", help=f"default: {DEFAULT_FILE}")
    add_flags(add, only=(*_OF_THE_SERVERS, *_OF_THE_OUTPUTS))


def main(args: argparse.Namespace) -> int:
    from specparity.harness.commands.record.recorder import record
    from specparity.harness.prompts.groups import TextPrompts

    try:
        recording = record(options_from(args), args.output)
    except (EngineError, NotExercised, Unsupported) as error:
        print(f"specparity: nothing was recorded: {one_line(str(error))}", file=sys.stderr)
        return Status.FAILED if isinstance(error, EngineError) else Status.UNDECIDED
    scored_outputs, info = recording.scored_outputs, recording.info
    tokens, accepted = (
        sum(len(scored.tokens) for scored in scored_outputs),
        sum(scored.accepted or 0 for scored in scored_outputs),
    )
    print(one_line(f"Recorded {info.name} {info.version} with {info.model} in {args.output}:"))
    print(f"{len(scored_outputs)} requests, {tokens} tokens, {accepted} accepted drafts.")
    if isinstance(recording.prompts, TextPrompts) and recording.prompts.left_out:
        print(one_line(f"Prompts left out: {recording.prompts.left_out}"))
    if not accepted:
        print("No draft was accepted, so this recording cannot show a drop in acceptance.")
    return Status.OK
