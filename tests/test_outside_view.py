"""`--observe outputs`, and how sharp and how honest a run is without a trace."""

import threading
from dataclasses import replace

import pytest
import torch

from specparity.engine.graphs.runner import Buffers
from specparity.engine.runtime import Download
from specparity.engine.trace import Dispatched, Forward, Trace
from specparity.harness import (
    Abort,
    Acceptance,
    Client,
    EngineInfo,
    Evict,
    Evidence,
    Feature,
    Output,
    Request,
    Sampling,
    Scenario,
    Settings,
    Submit,
    Unsupported,
    Wait,
)
from specparity.harness.checks.judge import judge
from specparity.harness.clients.client import Passes
from specparity.harness.core import tolerance
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import Failure
from specparity.harness.drivers.reference.driver import ReferenceDriver
from specparity.harness.faults.definition import wrapped
from specparity.harness.faults.planting import planted
from specparity.harness.judging.by_oracle import reference_subject
from specparity.harness.judging.case_runner import CaseRunner
from specparity.harness.prompts import FolderTokenizer
from specparity.harness.prompts.tiny import random_prompt

PROMPT = random_prompt(1002, 5)
ONE = Scenario.together(Request("r", PROMPT, 12))
OUTSIDE = ("--observe=outputs", "-n0", "--report=out")
DEEP_TREE = "test_deep_runs[topk=4,num_steps=5,num_draft_tokens=16]"


def test_an_outsider_sees_and_does_only_what_servers_allow():
    play = CaseRunner(reference_subject(Options(observe="outputs"))).judged
    dropped = Scenario((*ONE.events, Submit(Request("gone", PROMPT, 30, logprobs=1)), Wait(2), Abort("gone")))
    chain, tree = (play(Settings(target="moe", topk=topk), dropped) for topk in (1, 4))
    assert chain.trace is None and not chain.settings.strict and chain.outputs["r"].routing is None
    assert chain.outputs["r"].acceptance.per_step and tree.outputs["r"].acceptance.per_step is None
    assert chain.outputs["gone"] == Output(chain.outputs["gone"].tokens, "abort")
    for events in (
        (Evict("draft"),),
        (Submit(Request("r", PROMPT, 2, sampling=Sampling(1.0, draws=((0.0, 0.0),)))),),
        (Submit(Request("r", PROMPT, 2, conversation="talk")),),
    ):
        with pytest.raises(Unsupported):
            play(Settings(), Scenario(events))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_waiver_holds_while_its_bug_does(project, dtype):
    waiver = f'[[waiver]]\ncases = "{DEEP_TREE}"\nreason = "ancestors"\nlink = "x"\nclaim = "accepted drafts"'
    (project.root / "waivers.toml").write_text(waiver)
    run = ("run", DEEP_TREE, "test_alone", *OUTSIDE, f"--dtype={dtype}", "--waivers=waivers.toml")
    assert "waived: 1 case" in project.cli(*run, "--fault=lanes-keep-their-history").out
    mended = project.cli(*run)
    assert mended.status == 0 and "waived:" not in mended.out
    assert dtype == "float16" or "passes again: 1 case" in mended.out


@pytest.mark.parametrize(
    ("later", "status", "words"),
    [("assert 0, 'a second bug'", 1, "a second bug"), ("pytest.skip()", 0, "1 waived"), ("pass", 0, "1 waived")],
)
def test_waived_counts_hide_nothing_later_in_their_case(project, later, status, words):
    project.suite(
        "a",
        f"""
import pytest
from specparity.harness import Settings

def test_tree(run, workloads):
    run(Settings(topk=4), workloads["short"])
    {later}

def test_chain(run, workloads):
    run(Settings(), workloads["short"])
""",
    )
    waiver = '[[waiver]]\ncases = "test_tree"\nreason = "ancestors"\nlink = "x"\nclaim = "accepted drafts"'
    (project.root / "waivers.toml").write_text(waiver)
    result = project.run(*OUTSIDE, "--waivers=waivers.toml", "--fault=lanes-keep-their-history")
    assert result.status == status and words in result.out


def test_a_waiver_for_the_oracles_counts_does_not_cover_a_loss_under_graphs(project, tmp_path):
    case = "test_replay_equals_eager[topk=4,batch_size=4]"
    waiver = (
        f'[[waiver]]\ncases = "{case}"\nclaim = "are not the oracle\'s"\nreason = "r"\nlink = "https://example.org/1"'
    )
    (tmp_path / "known.toml").write_text(f"schema = 1\n{waiver}\n")
    run = ("run", *OUTSIDE, "--dtype=float16", f"--waivers={tmp_path / 'known.toml'}")
    run += ("--fault=lanes-keep-their-history",)
    known = project.cli(*run, case)
    assert known.status == 0 and "passes again" not in known.out
    assert "acceptance changed with a setting" in project.cli(*run, "--fault=qo-indptr-stride", case).out


def test_the_own_drafter_is_held_to_its_own_noise_in_bfloat16(project):
    run = ("run", "test_every_draft_is_accepted[num_steps=5]", *OUTSIDE, "--dtype=bfloat16")
    assert project.cli(*run).status == 0
    assert "the target rejected its own drafts" in project.cli(*run, "--fault=prefix-not-backed-by-draft").out


def test_counts_that_near_ties_excuse_are_no_evidence(project, monkeypatch):
    (project.root / "waivers.toml").write_text(f'[[waiver]]\ncases = "{DEEP_TREE}"\nreason = "ancestors"\nlink = "x"')
    result = project.cli("run", DEEP_TREE, *OUTSIDE, "--dtype=bfloat16", "--waivers=waivers.toml")
    assert "passes again" not in result.out
    monkeypatch.setitem(tolerance._DRAFT_ERRORS, "float32", 50.0)
    result = project.cli("run", "test_alone", *OUTSIDE, "--dtype=float32")
    assert result.status == 3 and f"never happened: {Evidence.FIRM_STEPS}" in result.out


def test_the_report_names_what_only_stood_in(project):
    result = project.cli("run", "test_chunked", "test_replay_equals_eager[batch_size=2]", *OUTSIDE)
    chunked, replayed = (case["stand_ins"] for case in project.report()["cases"])
    assert chunked == {Evidence.CHUNKED: Evidence.LONGER_THAN_A_CHUNK, Evidence.OVERLAPPED: "not seen from outside"}
    assert replayed[Evidence.PADDED_VERIFY] == Evidence.GRAPHED_STEPS
    assert result.status == 0 and "only a stand-in was seen" in result.out and "not seen from outside" in result.out


def test_a_case_without_an_engine_does_not_pass_for_one(project):
    project.cli("models", "tiny")
    for judged in ("--config=tiny/sglang.toml", "--observe=outputs"):
        result = project.cli("run", "-n0", judged, "test_golden_is_the_oracles[golden=short-dense]", "test_attention")
        assert result.status == 3 and "takes no part in this case" in result.out


class Batching(Client):
    """The reference engine as a server with graphs. Requests that come close together share a batch."""

    features = frozenset({Feature.ACCEPTANCE})
    settings = Settings(topk=4, graphs=True, graph_sizes=(4,), strict=False, dtype="float32", prefix_cache=False)
    faults, graphed = (), 1

    def describe(self):
        self.lock, self.queue, self.done, self.steps = threading.Lock(), [], {}, 0
        return EngineInfo("batching", "0", "dense", self.features, "float32", (2,), {Feature.GRAPHS: "--count"})

    def tokenizer(self):
        return FolderTokenizer(MODELS / "dense")

    def passes(self):
        return Passes(self.steps, self.graphed and self.steps)

    def generate(self, call):
        self.queue.append(call.request)
        threading.Event().wait(0.3)
        with self.lock, planted(self.faults):
            if batch := sorted(self.queue, key=lambda request: request.id):
                self.queue.clear()
                self.done |= ReferenceDriver().run(self.settings, Scenario.together(*batch)).outputs
                self.steps += max(len(self.done[request.id].acceptance.per_step) for request in batch)
            return self.done.pop(call.request.id)


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({}, 0, "1 passed"),
        ({"faults": ("qo-indptr-stride",)}, 1, "the accepted drafts are not the oracle's"),
        ({"graphed": 0}, 3, "never happened: steps that the server ran under graphs"),
        ({"graphed": None}, 3, "does not count them; it needs --count"),
    ],
)
def test_replay_equals_eager_on_a_server(project, monkeypatch, fields, status, words):
    for name, value in fields.items():
        monkeypatch.setattr(Batching, name, value)
    config = f'engine = "{__name__}:Batching"\nbundled = true\n[settings]\ndrafter = "eagle"\ntopk = 4'
    (project.root / "server.toml").write_text(config)
    result = project.cli("run", "--config=server.toml", "test_replay_equals_eager[batch_size=3]")
    assert result.status == status and words in result.out


class Counting(Client):
    """A server on a model of its own, which counts up. `accepts` gives the share of a request's drafts."""

    running = seen = 0

    def describe(self):
        self.both = threading.Barrier(2, timeout=0.1)
        return EngineInfo("counting", "0", "counter", frozenset({Feature.ACCEPTANCE}), "float32", (2,), vocab_size=256)

    def tokenizer(self):
        return FolderTokenizer(MODELS / "dense")

    def accepts(self, in_company):
        return 0.75

    def generate(self, call):
        count, self.seen = call.request.max_new_tokens, self.seen + 1
        tokens = tuple(3 + (call.request.prompt[-1] + n) % 250 for n in range(count))
        if self.connection.role == "baseline":
            return Output(tokens, "length")
        try:
            in_company = self.both.wait() is not None
        except threading.BrokenBarrierError:
            in_company = self.both.reset() is not None
        return Output(tokens, "length", acceptance=Acceptance(int(count * self.accepts(in_company)), count))


@pytest.mark.parametrize(
    ("accepts", "settings", "words"),
    [
        (Counting.accepts, "", "1 passed"),
        (lambda self, in_company: 0.25 if in_company else 0.75, "", "a batch or a hit lowers acceptance"),
        (lambda self, in_company: 0.25 if self.seen <= 2 else 0.75, "", "1 passed"),
        (lambda self, in_company: 1.0, 'drafter = "target"', "1 passed"),
        (Counting.accepts, 'drafter = "target"', "the target rejected its own drafts"),
    ],
    ids=["steady", "worse in a batch", "remembers", "own drafter", "damaged own drafter"],
)
def test_acceptance_is_judged_without_an_oracle(project, monkeypatch, accepts, settings, words):
    monkeypatch.setattr(Counting, "accepts", accepts)
    config = f'engine = "{__name__}:Counting"\n[baseline]\nargs = {{ plain = 1 }}\n[settings]\n{settings}'
    (project.root / "pair.toml").write_text(config)
    project.suite(
        "own",
        """
        def test_it(run, settings, workloads):
            run(settings, workloads.scenario(workloads.requests("r", workloads.some(2), max_new_tokens=60)))
        """,
    )
    assert words in project.run("--config=pair.toml").out


def test_a_setting_that_changes_acceptance_may_lower_it_in_a_batch(project, monkeypatch):
    monkeypatch.setattr(Counting, "acceptance_settings", lambda _: {"adaptive": True})
    test_acceptance_is_judged_without_an_oracle(
        project, monkeypatch, lambda _, shared: 0.75 - shared / 2, "", "1 passed"
    )


@pytest.mark.parametrize(("tokens", "blunt"), [(4, True), (60, False)])
def test_too_few_drafts_to_compare_are_named_and_mend_no_waiver(project, tokens, blunt):
    (project.root / "pair.toml").write_text(f'engine = "{__name__}:Counting"\n[baseline]\nargs = {{ plain = 1 }}')
    (project.root / "waivers.toml").write_text('[[waiver]]\ncases = "test_it"\nreason = "slow"\nlink = "x"')
    project.suite(
        "own",
        f"""
        from specparity.harness import assert_same_speculation

        def test_it(run, settings, workloads):
            scenario = workloads.scenario(workloads.requests("r", workloads.some(1), max_new_tokens={tokens}))
            assert_same_speculation(run(settings, scenario), run(settings, scenario))
        """,
    )
    out = project.run("--config=pair.toml", "--waivers=waivers.toml").out
    assert ("so few accepted drafts" in out, "passes again" in out) == (blunt, not blunt)


def test_a_replay_that_was_only_announced_is_seen():
    def eagerly(call, runner, batch, forward, *inputs):
        if not runner.sealed:
            return call(runner, batch, forward, *inputs)
        runner.recorder.emit(Dispatched, batch, runner.key_for(batch))
        return Buffers.first(forward(batch.lora, *inputs), batch.size)

    play = CaseRunner(reference_subject(Options())).judged
    with wrapped({"graphs.runner:GraphRunner.run": eagerly}), pytest.raises(Failure, match="not replayed as often"):
        play(Settings(graphs=True, graph_sizes=(2,)), ONE)


def test_a_trace_without_its_passes_is_seen():
    subject = reference_subject(Options())
    run = subject.driver.run(Settings(), ONE)
    silent = Trace([event for event in run.trace.events if not isinstance(event, Forward)])
    with pytest.raises(Failure, match="the trace lacks a pass of the target"):
        judge(subject, replace(run, trace=silent))


def test_a_release_waits_for_no_download(monkeypatch):
    def on_release(call, *args):
        released.append(args)
        with monkeypatch.context() as patch:
            patch.setattr(Download, "wait", pytest.fail)
            patch.setattr(torch.Tensor, "tolist", pytest.fail)
            return call(*args)

    released = []
    with wrapped({"engine:Engine.on_release": on_release}):
        run = CaseRunner(reference_subject(Options())).judged(Settings(target="moe", overlap=True), ONE)
    assert released and run.outputs["r"].routing
