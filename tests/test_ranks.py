"""What is refused on several ranks, how their disagreements are reported, and a replay before sealing."""

import sys
import threading
from dataclasses import replace

import pytest
import torch

from specparity.engine.errors import InputError
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.ranks.shares import model_share, shard_of
from specparity.engine.requests import Request
from specparity.engine.scenario import Abort, LoadAdapter, Scenario, Submit, Wait
from specparity.engine.settings import Settings
from specparity.engine.trace import Collective, Published, Trace
from specparity.harness.checks.policy.ranks import collectives_agree, hosts_agree
from specparity.harness.core.checkpoints import locate
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import EngineError, Failure, Unsupported
from specparity.harness.drivers.reference.driver import ReferenceDriver
from specparity.harness.drivers.reference.ranks import RanksDriver, dealt
from specparity.harness.faults.definition import wrapped
from specparity.harness.faults.planting import planted
from specparity.harness.judging.by_oracle import reference_subject
from specparity.harness.judging.case_runner import CaseRunner

BRIEF = Scenario.together(Request("r", (5, 6, 7, 8), 10, ignore_eos=True))


@pytest.fixture(scope="module")
def subject():
    subject = reference_subject(Options())
    yield subject
    subject.close()


@pytest.fixture
def judged(subject, monkeypatch):
    def run(settings, scenario, *faults):
        monkeypatch.setattr(subject.driver, "faults", faults)
        with planted(faults):
            return CaseRunner(subject).judged(settings, scenario)

    return run


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tp": 0}, "tp=0 is not a whole number"),
        ({"tp": 4, "pp": 4, "dp": 2}, "more than 16 ranks"),
        ({"tp": 3}, "tp=3 does not divide num_attention_heads=4"),
        ({"dp": 3}, "dp=3 does not divide hidden_size=128"),
        ({"pp": 5}, "pp=5 is more than the 4 layers"),
        ({"pp": 4, "target": "hybrid"}, "without a recurrent layer"),
        ({"tp": 2, "graphs": True, "device": "cuda"}, "graphs=True on several ranks needs device=cpu"),
    ],
)
def test_a_split_is_refused_by_name_before_any_rank_starts(fields, cause):
    adapter = RanksDriver()
    with pytest.raises(InputError, match=cause):
        adapter.run(Settings(**fields), BRIEF)
    assert adapter.pool is None


def test_a_users_model_that_does_not_split_is_unsupported():
    with pytest.raises(Unsupported, match="tp=3"):
        RanksDriver(locate("dense")).run(Settings(tp=3, drafter=None), BRIEF)


def test_one_process_does_not_pass_for_two_ranks():
    with pytest.raises(InputError, match="need 2 ranks"):
        ReferenceDriver().run(Settings(tp=2), BRIEF)


def test_bad_input_to_one_replica_is_bad_input(judged):
    requests = (*BRIEF.requests, Request("stray", (999,), 4))
    with pytest.raises(InputError, match="outside the vocabulary"):
        judged(Settings(dp=2), Scenario.together(*requests))


def test_a_shard_holds_its_part_alone():
    whole, name = Checkpoint(locate("dense")), "model.layers.0.self_attn.{}_proj.weight".format
    shares = [model_share(whole, shard, 4).tensors for shard in range(4)]
    assert torch.equal(torch.cat([share[name("q")] for share in shares]), whole.tensors[name("q")])
    assert torch.equal(torch.cat([share[name("o")] for share in shares], 1), whole.tensors[name("o")])
    assert torch.equal(torch.cat([share[name("k")] for share in shares[1::2]]), whole.tensors[name("k")])
    assert sum(shard_of("mlp.down_proj.bias", torch.ones(3), shard, 4, 2) for shard in range(4)).tolist() == [1, 1, 1]


def test_requests_go_round_but_follow_their_prefix():
    a, b, again = (Submit(Request(id, prompt, 2)) for id, prompt in zip("abc", [(1,) * 5, (2,), (1,) * 9], strict=True))
    first, second = dealt(Scenario((a, b, Wait(1), Abort("b"), again)), 2)
    assert (first.events, second.events) == ((a, Wait(1), again), (b, Wait(1), Abort("b")))


@pytest.mark.parametrize(
    ("fault", "fields", "claim", "step"),
    [
        ("greedy-ranks-decide-alone", {"tp": 2}, "ranks disagree on an accepted count", None),
        ("stages-assume-all-accepted", {"pp": 2}, "ranks disagree on a length", 2),
        ("idle-replica-drafts-once", {"dp": 2}, "ranks issued different collectives", 2),
        ("idle-replica-drafts-once", {"dp": 2, "tp": 2}, "ranks issued different collectives", 2),
    ],
)
def test_a_disagreement_names_the_ranks_and_the_step(judged, subject, fault, fields, claim, step):
    scenario = Scenario.together(*(Request(f"r{n}", prompt, 16) for n, prompt in enumerate(subject.prompts.repetitive)))
    with pytest.raises(Failure) as failure:
        judged(Settings(**fields), BRIEF if step else scenario, fault)
    finding = failure.value.finding
    assert (finding.claim, finding.step) == (claim, step or finding.step) and finding.step
    assert finding.expected.startswith("rank 0: ") and finding.actual.startswith(("rank 1: ", "rank 2: "))


def test_ranks_that_wait_in_different_groups_are_a_mismatch_too():
    logs = {0: Trace([Collective(3, (0, 1), "a sum", False)]), 1: Trace([Collective(3, (1, 2), "a vote", False)])}
    finding = next(collectives_agree(logs, whole=True))
    assert (finding.step, finding.actual) == (3, "rank 1: nothing more")
    assert not list(collectives_agree(logs, whole=False))


def test_a_stage_that_publishes_less_is_seen():
    (finding,) = hosts_agree({0: Trace([]), 1: Trace([Published(4, "draft", 1, "r", 4)])})
    assert (finding.step, finding.request) == (4, "r")


def test_only_the_last_stage_adds_the_drafters_rows(judged):
    assert len(judged(Settings(pp=2, drafter="draft_model"), BRIEF).outputs["r"].tokens) == 10


def test_replaying_before_sealing_breaks_two_ranks_and_only_the_audit_of_one(judged, subject):
    fault = "replay-before-sealing"
    scenario = Scenario((LoadAdapter("a", "lora_a"), Submit(replace(BRIEF.requests[0], adapter="a"))))
    graphs = Settings(graphs=True, graph_sizes=(1,))
    with pytest.raises(EngineError, match=r"at start-up.*before its buffer was registered"):
        judged(replace(graphs, tp=2), scenario, fault)
    with pytest.raises(Failure, match="replayed before capture was sealed"):
        judged(graphs, scenario, fault)
    with planted([fault]):
        alone = subject.driver.run(graphs, scenario)
    assert judged(Settings(tp=2), scenario, fault).outputs["r"].tokens == alone.outputs["r"].tokens


def test_a_thread_that_hangs_is_named_with_its_stack():
    released, driver = threading.Event(), RanksDriver(timeout=2)

    def prefill(call, worker, *args):
        if worker.ranks.world.rank == 1:
            released.wait()
        return call(worker, *args)

    stuck = {"worker:Worker.prefill": prefill}
    with wrapped(stuck), pytest.raises(EngineError, match=r"(?s)hung: no answer after 2 s.*\(rank 1\).*in launch"):
        driver.run(Settings(tp=2), BRIEF)
    released.set()
    assert len(RanksDriver().run(Settings(tp=2), BRIEF).outputs["r"].tokens) == 10


def test_a_thread_that_raises_frees_the_others():
    def sum(call, ranks, *args):
        return call(ranks, *args) if ranks.world.rank == 0 else call(ranks)

    with wrapped({"ranks.several:SeveralRanks.sum": sum}), pytest.raises(EngineError, match=r"(?s)TypeError.*rank 1"):
        RanksDriver().run(Settings(tp=2), BRIEF)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_thread_that_cannot_start_is_no_mismatch(rank):
    def build(call, ranks, settings, target, transport):
        return sys.exit("no memory") if transport.rank == rank else call(ranks, settings, target, transport)

    broken = wrapped({"ranks.several:SeveralRanks.__init__": build})
    with broken, pytest.raises(EngineError, match=rf"no memory.*\(rank {rank}\)"):
        RanksDriver().run(Settings(tp=2), BRIEF)


@pytest.mark.parametrize("fields", [{"tp": 2, "graphs": True}, {"pp": 2}, {"dp": 2}], ids=str)
def test_threads_and_processes_give_the_same(subject, fields):
    settings, scenario = Settings(**fields), Scenario.together(replace(BRIEF.requests[0], logprobs=2))
    in_processes = replace(settings, attention="specparity.kernels.torch_backend:attention")
    assert subject.driver.run(settings, scenario).outputs == subject.driver.run(in_processes, scenario).outputs
    assert subject.driver.pool.processes
