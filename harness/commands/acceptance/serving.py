"""Outputs and counts from a server that runs the same target and drafter."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario
from specparity.engine.settings import TreeShape
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.core.features import Feature
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import EngineError, Unsupported
from specparity.harness.drivers.served.config import load_config
from specparity.harness.drivers.served.driver import ServedDriver, same_drafter
from specparity.harness.drivers.served.pool import ServerPool
from specparity.harness.oracle.acceptance import Continuation
from specparity.harness.prompts.tokenizer import has_tokenizer


@dataclass(frozen=True)
class Served:
    continuations: list[Continuation]
    shape: TreeShape
    precision: str
    conventions: frozenset[str]


def ask_server(
    options: Options,
    target: Path,
    kind: str,
    shape: TreeShape | None,
    requests: Sequence[Request],
    progress: Callable[[str], None],
) -> Served:
    """Sends one request at a time, from cold caches. Without a `shape`, the server keeps its own."""
    config = replace(load_config(options), bundled=False)  # One server with one shape, so nothing is deferred.
    if (connection := config.candidate.connection).model is None and has_tokenizer(target):
        # A client wants a tokenizer, and the server's own path to it may mean nothing here.
        config = replace(config, candidate=replace(config.candidate, connection=replace(connection, model=str(target))))
    settings = replace(config.settings, drafter=kind, prefix_cache=False, **(asdict(shape) if shape else {}))
    with closing(ServerPool(config, baseline_optional=True)) as pool:
        checked = pool.candidate(settings)
        info, runs = checked.info, checked.run(lambda: checked.client.effective(settings))
        _check_offered(checked)
        if runs.drafter is None:
            raise Unsupported(f"{info.name} runs without speculation")
        if others := ", ".join(f"{name}={value}" for name, value in checked.acceptance_settings().items()):
            raise Unsupported(f"{info.name} runs with {others}, which changes its acceptance; start it without that")
        same_kind = same_drafter(runs.drafter, kind)
        insist(same_kind, f"{info.name} drafts with {runs.drafter}, and --draft is of the kind {kind}")
        insist(
            shape or options.config or "num_steps" in checked.stated(),
            f"{info.name} does not say how many steps it drafts: give its --num-steps, and --topk for a tree",
        )
        insist(shape in (None, runs.shape), f"{info.name} runs {runs.shape}, which is not the shape that was asked for")
        continuations, driver = [], ServedDriver(pool, info)
        for number, request in enumerate(requests):
            progress(f"asking {info.name}, request {number + 1} of {len(requests)}")
            output = driver.run(settings, Scenario.together(request)).outputs[request.id]
            place, origin = f"request {number}", f"{info.name} {info.version}"
            try:
                continuations.append(Continuation(request.prompt, output.tokens, (), output.acceptance, place, origin))
            except InputError as error:
                raise EngineError(f"{info.name} contradicts itself in {error}") from error
    return Served(continuations, runs.shape, str(info.precision), info.head_conventions)


def _check_offered(checked: CheckedClient) -> None:
    info = checked.info
    if not checked.client.real_tokens:
        raise Unsupported(f"{info.name} does not show its token ids")
    if Feature.ACCEPTANCE not in info.features:
        hint = info.hints.get(Feature.ACCEPTANCE)
        raise Unsupported(f"{info.name} reports no acceptance" + (f"; it needs {hint}" if hint else ""))
