"""A server that is held to a baseline: the same model without speculation, live or from a recording."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from specparity.engine.errors import insist
from specparity.engine.requests import Request, Tokens
from specparity.engine.scenario import Abort, Scenario
from specparity.engine.settings import Settings
from specparity.harness.baseline.noise import ScoredOutput, measure_noise
from specparity.harness.baseline.recording import Recording, read_recording
from specparity.harness.baseline.scorer import BaselineScorer
from specparity.harness.checks.subject import UNSTATED
from specparity.harness.clients.calls import Call, Refused
from specparity.harness.clients.one_token import OneTokenClient
from specparity.harness.core.features import EngineInfo, Feature, features_needed
from specparity.harness.core.protocol import Run
from specparity.harness.core.tolerance import Tolerance
from specparity.harness.core.verdicts import NotExercised, Unsupported
from specparity.harness.drivers.served.config import ServersConfig
from specparity.harness.drivers.served.driver import ServedDriver, play
from specparity.harness.drivers.served.pool import ServerPool
from specparity.harness.prompts import read_prompts, text_prompts
from specparity.harness.prompts.groups import TextPrompts
from specparity.harness.prompts.records import Prompts
from specparity.harness.workloads.builder import LONGEST_SHARE
from specparity.harness.workloads.parameters import uncovered

NEW_TOKENS, FULL_NEW_TOKENS = 16, 64
PROMPT_COUNTS = {(False, False): 2, (False, True): 12, (True, False): 8, (True, True): 256}
"""Prompts in each group, by whether they are the user's own and whether the run is --full."""
_CANDIDATE_ALONE = frozenset({Feature.ACCEPTANCE, Feature.PREFIX_CACHE, Feature.ABORT, Feature.GRAPHS, Feature.UPKEEP})
"""Features that can be judged even if the baseline lacks them."""


class BaselineSubject:
    def __init__(self, config: ServersConfig, *, baseline_optional: bool = False) -> None:
        options = config.options
        insist(not config.by_oracle, "this configuration is held to the oracle, and needs no recording")
        insist(not (options.recording and options.prompts), "a recording brings its own prompts; leave --prompts out")
        if options.prompts is not None:
            read_prompts(options.prompts)  # a bad file should not cost the start of a server
        self.recording: Recording | None = None if options.recording is None else read_recording(options.recording)
        self.settings = config.settings
        self.pool = ServerPool(config, baseline_optional=baseline_optional or self.recording is not None)
        self._config = config
        self._texts: dict[Tokens, str] = {}
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def scorer(self, settings: Settings) -> BaselineScorer:
        return self._scorer

    def tolerance(self, settings: Settings) -> Tolerance:
        return self.noise.tolerance(str(self.driver.describe().precision), other_kernels=self.recording is not None)

    def decode(self, tokens: Tokens) -> str:
        if tokens not in self._texts:
            self._texts[tokens] = self.pool.either().decode(tokens)
        return self._texts[tokens]

    def environment(self) -> dict[str, str]:
        info, tolerance, prompts = self.driver.describe(), self.tolerance(self.settings), self.prompts
        source = self._config.options.recording or self._config.options.prompts or "built in"
        facts = {
            "engine": f"{info.name} {info.version}",
            "baseline": self._baseline_name,
            "model": info.model,
            "device": info.device or UNSTATED,
            "precision": f"{info.precision}{'' if self._precision_known else ' (assumed; pass --precision)'}",
            "prompts": f"{len(prompts.short)} short and {len(prompts.long)} long ({source})",
            "noise": f"a margin moved by {self.noise.worst:.2g} at most and {self.noise.mean:.2g} on average, "
            f"at {self.noise.positions} positions of the controls",
            "sensitivity": f"a token {tolerance.regret:.2g} below the best logprob fails, "
            f"as does a logprob that is off by {tolerance.logprob:.2g}",
        }
        if isinstance(prompts, TextPrompts) and prompts.left_out:
            facts["prompts_left_out"] = prompts.left_out
        if names := uncovered(info):
            facts["parameters that no case covers"] = ", ".join(names)
        if Feature.LOGPROBS not in self._baseline_info.features:
            facts |= {"noise": "not measured", "sensitivity": "without logprobs, outputs must be equal"}
        return facts if self.pool.logs is None else facts | {"logs": str(self.pool.logs)}

    def close(self) -> None:
        self.pool.close()

    def _open(self) -> None:
        in_turn = self._config.in_turn
        checked = self.pool.baseline()
        baseline = self._baseline_info = checked.info
        self.has_live_baseline = not isinstance(checked.client, OneTokenClient)
        self._real_tokens = checked.client.real_tokens
        self._baseline_name = f"{baseline.name} {baseline.version}"
        self._scorer = BaselineScorer(self.pool.baseline)
        # A wrong pair is refused before the controls run, where both servers can be up.
        info = baseline if in_turn else self._meet_candidate()
        self._context = info.context
        if self.recording is None:
            self.prompts = self.make_prompts()
            self.scored_outputs = self._own_outputs()
            self.noise = measure_noise(self.pool.baseline(), self.scored_outputs)
        else:
            self._adopt(self.recording)
        if in_turn:
            self.pool.close()
            info = self._meet_candidate()
        self.noise.refuse_beyond(str(info.precision))
        self.driver = ServedDriver(self.pool, info, _PlainRuns(self.pool, self._scorer))
        self._scorer.regret_limit = self.tolerance(self.settings).regret

    def _meet_candidate(self) -> EngineInfo:
        candidate = self.pool.candidate(self.settings)
        aliases = [side.connection.model or "" for side in (self._config.baseline, self._config.candidate)]
        refuse_different_models(self._baseline_info, candidate.info, "baseline", aliases)
        insist(
            candidate.client.real_tokens == self._real_tokens,
            f"only the {'baseline' if self._real_tokens else 'candidate'} shows token ids; "
            "leave --model out to judge both servers by their text",
        )
        self._precision_known = candidate.precision_known
        return common_ground(self._baseline_info, candidate.info)

    def make_prompts(self, least_count: int = 1, least_new_tokens: int = 1) -> Prompts:
        options, tokenizer = self._config.options, self.pool.either()
        info = tokenizer.info
        count = PROMPT_COUNTS[options.prompts is not None, options.full]
        new_tokens = self._config.new_tokens or max(FULL_NEW_TOKENS if options.full else NEW_TOKENS, least_new_tokens)
        return text_prompts(
            tokenizer,
            options.prompts,
            new_tokens,
            count=self._config.prompt_count or max(count, least_count),
            seed=options.seed,
            eos_tokens=info.eos_tokens,
            vocab_size=info.vocab_size,
            context=None if self._context is None else self._context - 1 - (LONGEST_SHARE - 1) * new_tokens,
            text_only=not self._real_tokens,
        )

    def _own_outputs(self) -> tuple[ScoredOutput, ...]:
        """The baseline's outputs for the control runs. Under `in_turn` it also runs the other prompts now."""
        prompts = self.prompts
        controls = dict.fromkeys((prompts.repetitive[0], prompts.short[0], *prompts.long[:2]))
        others = (*prompts.short, *prompts.long, *prompts.repetitive, *prompts.odd) if self._config.in_turn else ()
        scored_outputs = []
        for number, prompt in enumerate(controls | dict.fromkeys(others)):
            call = Call(Request(f"control{number}", prompt, prompts.new_tokens))
            try:
                output = self._scorer.generate(call)
                rows = self._scorer.rows(call, output.tokens)
            except (Unsupported, Refused):  # the cases that use this prompt will say why
                continue
            speculates = output.acceptance is not None and output.acceptance.accepted
            insist(not speculates, "the baseline accepted drafts; it must be the server without speculation")
            if prompt in controls and Feature.LOGPROBS in self._baseline_info.features:
                scored_outputs.append(ScoredOutput(call.request, output.tokens, tuple(rows), None))
                for position in range(len(rows) if self._config.in_turn else 0):
                    self._scorer.cold_row(call, output.tokens, position)
        return tuple(scored_outputs)

    def _adopt(self, recording: Recording) -> None:
        insist(self._real_tokens, "a recording holds token ids; pass --model with a server that returns them")
        refuse_different_models(recording.info, self._baseline_info, "recording")
        self.prompts, self.noise, self.scored_outputs = recording.prompts, recording.noise, recording.scored_outputs
        self._baseline_name = f"a recording of {recording.info.name} {recording.info.version}"
        for scored in recording.scored_outputs:
            self._scorer.remember(scored.call, scored.tokens, scored.rows, scored.cold_rows)


def refuse_different_models(first: EngineInfo, second: EngineInfo, name: str, aliases: Sequence[str] = ()) -> None:
    """Refuses engines whose `identity` differs. `aliases` are names that the user gives for one and the same model."""
    for key in sorted(first.identity.keys() & second.identity.keys()):
        ours, theirs = first.identity[key], second.identity[key]
        message = f"the {name} and the candidate are different models: {key} is {ours} and {theirs}"
        if key == "model" and name == "baseline":
            if [ours, theirs] == [PurePath(alias).name.lower() for alias in aliases]:
                continue
            message += "; if these are names of one model, give them as each server's `model` in a --config file"
        insist(ours == theirs, message)


def common_ground(baseline: EngineInfo, candidate: EngineInfo) -> EngineInfo:
    """What the candidate offers and the baseline can judge."""
    adapters = tuple(name for name in candidate.adapters if name in baseline.adapters)
    features = candidate.features & (baseline.features | _CANDIDATE_ALONE)
    return replace(
        candidate,
        features=features if adapters else features - {Feature.LORA},
        hints={**baseline.hints, **candidate.hints},
        adapters=adapters,
        options={name: value for name, value in candidate.options.items() if name in baseline.options},
        boundaries={**baseline.boundaries, **candidate.boundaries},
        context=min(filter(None, (baseline.context, candidate.context)), default=None),
    )


class _PlainRuns:
    """Plays the runs without speculation on the baseline, each once."""

    def __init__(self, pool: ServerPool, scorer: BaselineScorer) -> None:
        self._pool, self._scorer = pool, scorer
        self._plays: dict[tuple[Scenario, bool], Run] = {}

    def __call__(self, settings: Settings, scenario: Scenario) -> Run:
        """Plays on the baseline. Without a prefix cache or aborts, outputs that the scorer knows are reused."""
        try:
            if settings.prefix_cache or any(isinstance(event, Abort) for event in scenario.events):
                return replace(self._played(settings, scenario), settings=settings)
            calls = (Call(request, adapter) for request, adapter in scenario.submissions())
            return Run(settings, scenario, {call.request.id: self._scorer.generate(call) for call in calls})
        except Refused as error:
            reason = f"it is refused without speculation too: {str(error).splitlines()[0]}"
            options = (name for request in scenario.requests for name, _ in request.options)
            if listed := ", ".join(dict.fromkeys((*features_needed(settings, scenario), *options))):
                raise NotExercised(f"{listed} went unjudged, although the client lists it: {reason}") from error
            raise Unsupported(reason) from error

    def _played(self, settings: Settings, scenario: Scenario) -> Run:
        if (key := (scenario, settings.prefix_cache)) not in self._plays:
            self._plays[key] = play(self._pool.baseline(), settings, scenario)
        return self._plays[key]
