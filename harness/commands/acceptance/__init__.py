"""Compute the acceptance that a correct engine must reach with a target and a drafter."""

import argparse
import sys
from contextlib import closing
from pathlib import Path

from specparity.engine.errors import insist
from specparity.engine.settings import DEVICES
from specparity.harness.core.features import BLANK_FIRST_EMBEDDING, QUERY_BEFORE_ROOT
from specparity.harness.core.options import Options
from specparity.harness.core.text import one_line
from specparity.harness.core.verdicts import EngineError, NotExercised, Status, Unsupported
from specparity.harness.reports.terminal import Progress

MAX_NEW_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="the target: a folder, a hub name or a bundled model")
    parser.add_argument("--draft", help="the drafter, named in the same way, or ngram (default: the target's MTP head)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompts", type=Path, metavar="FILE", help="texts, chats or token ids (default: built in)")
    source.add_argument(
        "--tokens", type=Path, metavar="FILE", help="count on these outputs, and stream the target's layers"
    )
    source.add_argument("--recording", type=Path, metavar="FILE", help="the same for a file of `specparity record`")
    server = parser.add_argument_group("server", "Let a server generate, and hold its counts to the oracle's.")
    server.add_argument("--engine", metavar="NAME", help="its client, as for `specparity run`")
    server.add_argument("--candidate", metavar="URL", help="its address")
    server.add_argument("--config", type=Path, metavar="FILE", help="TOML that describes it, or starts it")
    server.add_argument("--timeout", type=float, default=Options.timeout, metavar="SECONDS", help="for one request")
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
        help="an engine's count may differ where the tree's margin is this small (default: by its precision)",
    )
    parser.add_argument(
        "--head-convention",
        action="append",
        default=[],
        choices=(BLANK_FIRST_EMBEDDING, QUERY_BEFORE_ROOT),
        help="with --tokens: how the engine runs the head, which a server says itself; repeats",
    )
    parser.add_argument("--device", choices=DEVICES, default="cpu", help="where the engine and the oracle compute")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write acceptance.json and tokens.jsonl there")


def main(args: argparse.Namespace) -> int:
    import torch

    from specparity.harness.commands.acceptance.job import AcceptanceJob, run
    from specparity.harness.commands.acceptance.result import prepare_folder

    generating = args.max_new_tokens is not None or args.ignore_eos or args.no_chat_template
    insist(
        not ((args.tokens or args.recording) and generating),
        "the file gives the outputs, so --max-new-tokens, --ignore-eos and --no-chat-template have no effect",
    )
    server = Options(engine=args.engine, candidate=args.candidate, config=args.config, timeout=args.timeout)
    job = AcceptanceJob(
        model=args.model,
        draft=args.draft,
        prompts=args.prompts,
        tokens=args.tokens,
        recording=args.recording,
        server=server if server.outside else None,
        num_steps=tuple(args.num_steps or ()),
        topk=tuple(args.topk or ()),
        num_draft_tokens=tuple(args.num_draft_tokens or ()),
        max_new_tokens=MAX_NEW_TOKENS if args.max_new_tokens is None else args.max_new_tokens,
        ignore_eos=args.ignore_eos,
        chat_template=not args.no_chat_template,
        noise=args.noise,
        device=args.device,
        head_conventions=frozenset(args.head_convention),
    )
    if args.report:
        prepare_folder(args.report, args.tokens or args.recording or args.prompts)
    if args.device == "cuda" and not torch.cuda.is_available():
        return _give_up("--device cuda: torch finds no CUDA device")
    try:
        with closing(Progress(sys.stderr)) as progress:
            result = run(job, progress.status)
    except (EngineError, NotExercised, Unsupported) as error:
        return _give_up(str(error), Status.FAILED if isinstance(error, EngineError) else Status.UNDECIDED)
    except torch.OutOfMemoryError as error:
        return _give_up(f"the job needs more memory than was estimated: {error}")
    print(result.as_text())
    if args.report:
        result.save(args.report)
    if result.reached is False:
        return Status.FAILED
    if not any(request.accepted[result.shapes[0]] for request in result.requests):
        return _give_up("every output ended with its first token, so there was no step to count")
    if result.foreign and result.comparisons:
        return _give_up("the outputs are not this target's greedy ones: the engine ran another model, sampled or erred")
    if result.reached is None and result.differences:
        return _give_up(f"a noise of {result.setup.noise:.3g} would excuse any count; give a smaller --noise")
    if result.reached is None and (job.server or job.recording):
        return _give_up("the engine reported no acceptance, so nothing was compared")
    if job.tokens and not result.comparisons:
        print("\nNo engine was judged: no request in the file has accepted_per_step, histogram or accepted.")
    return Status.OK


def _give_up(reason: str, status: Status = Status.UNDECIDED) -> int:
    print(f"specparity: {one_line(reason)}", file=sys.stderr)
    return status
