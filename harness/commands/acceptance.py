"""Compute the acceptance that a correct engine must reach with a target and a drafter."""

import argparse
import sys
from pathlib import Path

from specparity.engine.errors import InputError, insist
from specparity.engine.settings import DEVICES
from specparity.harness.status import Status

MAX_NEW_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="the target: a folder, a hub name or a bundled model")
    parser.add_argument("--draft", required=True, help="the drafter, named in the same way, or ngram")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompts", type=Path, metavar="FILE", help="texts, chats or token ids (default: built in)")
    source.add_argument(
        "--tokens", type=Path, metavar="FILE", help="count on these outputs, and stream the target's layers"
    )
    shapes = parser.add_argument_group("tree shape", "Repeat these to ask for several shapes. They pair up in order.")
    shapes.add_argument("--num-steps", type=int, action="append", metavar="S", help="the depth (default: 3)")
    shapes.add_argument("--topk", type=int, action="append", metavar="K", help="children of a node (default: 1)")
    shapes.add_argument(
        "--num-draft-tokens",
        type=int,
        action="append",
        metavar="N",
        help="nodes, with the root (default: S + 1 in a chain, and twice that in a tree)",
    )
    parser.add_argument("--max-new-tokens", type=int, metavar="T", help=f"for each prompt (default: {MAX_NEW_TOKENS})")
    parser.add_argument("--ignore-eos", action="store_true", help="generate past EOS")
    parser.add_argument("--no-chat-template", action="store_true", help="use texts as they are")
    parser.add_argument(
        "--noise",
        type=float,
        default=1e-3,
        help="a count in --tokens may differ where the tree's margin is this small (default: %(default)s)",
    )
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write acceptance.json and tokens.jsonl there")


def main(args: argparse.Namespace) -> int:
    import torch

    from specparity.harness.acceptance.job import Job, run

    generating = args.max_new_tokens is not None or args.ignore_eos or args.no_chat_template
    insist(
        not (args.tokens and generating),
        "--tokens gives the outputs, so --max-new-tokens, --ignore-eos and --no-chat-template have no effect",
    )
    job = Job(
        model=args.model,
        draft=args.draft,
        prompts=args.prompts,
        tokens=args.tokens,
        num_steps=tuple(args.num_steps or ()),
        topk=tuple(args.topk or ()),
        num_draft_tokens=tuple(args.num_draft_tokens or ()),
        max_new_tokens=MAX_NEW_TOKENS if args.max_new_tokens is None else args.max_new_tokens,
        ignore_eos=args.ignore_eos,
        chat_template=not args.no_chat_template,
        noise=args.noise,
        device=args.device,
    )
    if args.device == "cuda" and not torch.cuda.is_available():
        print("specparity: --device cuda: torch finds no CUDA device", file=sys.stderr)
        return Status.UNDECIDED
    if args.report:
        _make_folder(args.report, args.tokens or args.prompts)
    result = run(job, _show_progress)
    print(result.as_text())
    if args.report:
        result.save(args.report)
    if result.unexplained:
        return Status.FAILED
    if not any(request.accepted[result.shapes[0]] for request in result.requests):
        print("specparity: every output ended with its first token, so there was no step to count", file=sys.stderr)
        return Status.UNDECIDED
    return Status.OK


def _make_folder(folder: Path, source: Path | None) -> None:
    overwrites = source and source.resolve() == (folder / "tokens.jsonl").resolve()
    insist(not overwrites, f"--report {folder} would overwrite {source}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--report {folder}: {error.strerror}") from error


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        print(f"\r{done} of {total} requests", end="\n" if done == total else "", file=sys.stderr, flush=True)
