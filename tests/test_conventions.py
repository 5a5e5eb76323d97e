"""An engine's own conventions are no bugs once its adapter declares them, and a wrong declaration is caught."""

from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import pytest
import torch

from specparity.engine.settings import TreeShape
from specparity.harness import Acceptance, Client, ClientTests, Connection, EngineInfo, Feature, Output
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.oracle import Oracle, accepted_path
from specparity.harness.prompts import FolderTokenizer

CONVENTIONS = ("logprobs_after_penalties", "clips_last_step", "drafts_in_first_pass")
OF_PENALTIES = frozenset({"repetition_skips_prompt", "repetition_last"})
LOGPROBS = "test_penalized_logprobs"
oracle = cache(lambda conventions=frozenset(): Oracle(MODELS / "dense", penalty_conventions=conventions))


class Conventional(Client):
    """A correct greedy engine with a draft model, which `does` some things in its own way and `declares` some."""

    features = frozenset({Feature.ACCEPTANCE, Feature.LOGPROBS, Feature.PENALTIES})
    concurrent = False
    does = baseline_does = declares = frozenset()

    def describe(self):
        declared = dict.fromkeys(self.declares - OF_PENALTIES, True) | {
            "penalty_conventions": OF_PENALTIES & self.declares
        }
        return EngineInfo("conventional", "0", "dense", self.features, "float32", (2,), vocab_size=256, **declared)

    def tokenizer(self):
        return FolderTokenizer(MODELS / "dense")

    def generate(self, call):
        request, candidate = call.request, self.connection.role == "candidate"
        does, length = self.does if candidate else self.baseline_does, request.max_new_tokens
        assert not request.sampling.temperature or request.sampling.top_p < 0.001
        greedy = replace(request, sampling=replace(request.sampling, temperature=0.0, top_p=1.0))
        model = oracle(OF_PENALTIES & does)
        following = model.generate(replace(greedy, max_new_tokens=length + 4, ignore_eos=True), None)
        tokens = following[:length]
        if not request.ignore_eos and 2 in tokens:
            tokens = tokens[: tokens.index(2) + 1]
        output = Output(tokens, "stop" if tokens[-1] == 2 and not request.ignore_eos else "length")
        if request.logprobs is not None:
            scores = model.score(request, tokens, None)
            values = scores.logprobs if "logprobs_after_penalties" in does else scores.raw
            if "logprobs_after_temperature" in does and not request.sampling.greedy:
                values = torch.tensor(values / request.sampling.temperature).float().softmax(1).log().clamp(min=-1e38)
            pairs = (zip(*row, strict=True) for row in zip(scores.ids.tolist(), values.tolist(), strict=True))
            rows = [sorted(row, key=lambda one: -one[1]) for row in pairs]
            own = tuple(dict(row)[token] for row, token in zip(rows, tokens, strict=True))
            output = replace(output, logprobs=own, top_logprobs=tuple(tuple(row[: request.logprobs]) for row in rows))
        steps, made = [], 0 if "drafts_in_first_pass" in does else 1
        while candidate and made < len(tokens):
            drafter, root = oracle().drafter("draft_model", MODELS / "draft_model"), len(request.prompt) + made - 1
            (proposal,) = drafter.trees(request.prompt + following, None, (root,), TreeShape.of(3, 1))
            known = following[made : length - 1] if "clips_last_step" in does else following[made:]
            astray = "drafts_follow_sampling" in does and request.sampling.penalized
            steps.append(3 if astray and len(known) > 3 else len(accepted_path(proposal.tree, known)))
            made += steps[-1] + 1
        return replace(output, acceptance=Acceptance(sum(steps), per_step=tuple(steps)))


@pytest.fixture
def judge(project, monkeypatch):
    project.suite(
        "own",
        f"""
        from specparity.harness import Sampling, assert_acceptance_is_the_oracles

        def {LOGPROBS}(run, settings, workloads):
            asked = dict(sampling=Sampling(repetition_penalty=0.5, frequency_penalty=0.8), logprobs=2)
            run(settings, workloads.scenario(workloads.requests("r", workloads.prompts.repetitive[:1], 0.6, **asked)))

        def test_tempered_logprobs(run, settings, workloads):
            for value in (0.6, 0.01):
                asked = dict(sampling=Sampling(value, top_p=0.0001), logprobs=2)
                prompts = workloads.prompts.repetitive[:1]
                run(settings, workloads.scenario(workloads.requests("r", prompts, 0.6, **asked)))

        def test_counts(run, settings, workloads):
            requests = workloads.requests("r", workloads.revealing[:4], 0.3, ignore_eos=True)
            assert_acceptance_is_the_oracles(run(settings, workloads.scenario(requests)))
        """,
    )

    def run(side, *cases, **fields):
        for name, value in fields.items():
            monkeypatch.setattr(Conventional, name, value)
        Path("engine.toml").write_text(f'engine = "{__name__}:Conventional"\n{side}')
        return project.run("--config=engine.toml", *(cases or (LOGPROBS, "test_counts"))).status

    return run


@pytest.mark.parametrize("convention", [*CONVENTIONS, *sorted(OF_PENALTIES), "drafts_follow_sampling"])
def test_against_the_oracle_a_convention_must_be_declared(judge, convention):
    assert judge("bundled = true", does={convention}) == 1
    assert judge("bundled = true", declares={convention}) == 0


class TopPFirst(Conventional):
    """Its sample is the last token that top-k leaves of the whole vocabulary's nucleus."""

    features = frozenset({Feature.ACCEPTANCE, Feature.SAMPLING})

    def generate(self, call):
        sampling = call.request.sampling
        scores = oracle().score(call.request, (0,), None)
        shares = torch.tensor(scores.logprobs[0] / sampling.temperature).softmax(0)
        kept = min(sampling.top_k, 1 + int((shares.cumsum(0) < sampling.top_p).sum()))
        return Output((int(scores.ids[0, kept - 1]),), "length", acceptance=Acceptance(0))


def test_top_p_before_top_k_must_be_declared(project, monkeypatch):
    project.suite(
        "own",
        """
        from specparity.harness import Sampling

        def test_both_cuts(run, settings, workloads):
            asked = dict(sampling=Sampling(2.0, top_k=3, top_p=0.3), max_new_tokens=1, ignore_eos=True)
            run(settings, workloads.scenario(workloads.requests("r", workloads.some(8), **asked)))
        """,
    )
    Path("engine.toml").write_text(f'engine = "{__name__}:TopPFirst"\nbundled = true')
    assert "a sampled token has no probability" in project.run("--config=engine.toml", "test_both_cuts").out
    monkeypatch.setattr(TopPFirst, "declares", {"top_p_before_top_k"})
    declared = project.run("--config=engine.toml", "test_both_cuts").out
    assert "FAILED" not in declared and "8 tokens compared" in declared


def test_logprobs_that_follow_the_temperature_must_be_declared(judge):
    tempered, case = {"logprobs_after_temperature"}, ("bundled = true", "test_tempered_logprobs")
    assert judge(*case, does=tempered, features=Conventional.features | {Feature.SAMPLING}) == 1
    assert judge(*case, declares=tempered) == 0
    assert judge(*case, does=set()) == 1


@pytest.mark.parametrize(("baseline", "candidate"), [*product((False, True), repeat=2)])
def test_against_a_baseline_logprobs_follow_its_own_convention(judge, baseline, candidate):
    does, baseline_does = (set(CONVENTIONS[:1] * after) for after in (candidate, baseline))
    status = judge("[baseline]\nargs = { plain = 1 }", LOGPROBS, does=does, baseline_does=baseline_does)
    assert status == (baseline != candidate)


def declarations(does, declares):
    class Declared(Conventional):
        pass

    Declared.does = Declared.baseline_does = does
    Declared.declares = declares

    class Tests(ClientTests):
        def make_client(self):
            return Declared(Connection(role="baseline"))

        def make_speculating_client(self):
            return Declared(Connection())

    return Tests


@pytest.mark.parametrize("does", [(), *((one,) for one in CONVENTIONS), CONVENTIONS])
def test_the_conformance_tests_verify_each_declaration(pytester, does):
    wrong = {f"TestWithout{n}": set(does) ^ {one} for n, one in enumerate(CONVENTIONS)}
    classes = "\n".join(
        f"{name} = declarations({set(does)}, {declares})"
        for name, declares in {"TestRight": set(does), **wrong}.items()
    )
    pytester.makepyfile(f"from {__name__} import declarations\n{classes}")
    failed = pytester.inline_run("-k", "as_declared", "-p", "no:cacheprovider").getfailures()
    assert {report.nodeid.split("::")[1] for report in failed} == wrong.keys()
