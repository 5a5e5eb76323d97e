"""`explore`, `replay` and `--narrow` on a server that is wrong in one way at a time."""

import json
import re
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness import Chat, Message, Query
from specparity.harness.clients.calls import Call, Stalled
from specparity.harness.commands.explore import session
from specparity.harness.commands.explore.servers import reproduction
from specparity.harness.commands.explore.servers.known import Known
from specparity.harness.commands.explore.servers.starts import Starts
from specparity.harness.commands.explore.settings import SeededRandom
from specparity.harness.commands.models import write_ready
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import EngineError, Failure, Finding, NotExercised, Phase
from specparity.harness.drivers.served.config import load_config
from specparity.harness.drivers.served.pool import MAX_RESTARTS, ServerPool
from specparity.harness.judging import server_narrowing
from specparity.harness.judging.server_narrowing import ServerNarrowing, plainest
from specparity.harness.judging.server_player import ServerPlayer
from specparity.harness.judging.trial import Trial, load_trial, save_trial

SERVER = (sys.executable, str(Path(__file__).with_name("wrong_server.py")), "{port}")
WAIVER = '[[waiver]]\ncases = "x"\nclaim = "token"\nreason = "Known"\nlink = "here"\nneeds = '


@pytest.fixture
def on(project):
    def call(wrong, command, *args, drafts="4", baseline="no"):
        sides = {"baseline": ["0", baseline], "candidate": [drafts, wrong]}
        tables = (f"[{side}]\ncommand = {json.dumps([*SERVER, *words])}" for side, words in sides.items())
        (project.root / "pair.toml").write_text("\n".join(['engine = "llamacpp"', *tables]))
        limits = ("--minutes=10", "--scenarios=40", "--out=found") if command == "explore" else ()
        return project.cli(command, "--config=pair.toml", *limits, *args)

    return call


def found(project, folder="found"):
    return [(path, load_trial(path)) for path in sorted((project.root / folder).glob("*.json"))]


def test_a_right_server_passes_under_drawn_settings(on, project):
    result = on("no", "explore", drafts="{num_steps}")
    assert result.status == 0 and "40 scenarios" in result.out and not (project.root / "found").exists()
    assert re.search(r"num_steps: \d \(\d+\), \d", result.out) and "answers" in result.out


def test_a_server_that_never_drafts_is_undecided(on):
    assert on("useless", "explore", "--scenarios=3").status == 3


@pytest.mark.parametrize(
    ("wrong", "needs"),
    [
        ("prompt:60", "needs only one request; it failed in 3 of 3 repeats"),
        ("penalty", "needs a penalty and one request"),
        ("stream", "needs a stream and one request"),
        ("cold", "needs only two requests that arrive apart"),
        ("chat", "needs a chat and one request"),
        ("dies:60", "needs only one request; it failed in 1 of 1 repeat"),
    ],
)
def test_a_bug_is_found_narrowed_and_replayed(on, project, wrong, needs):
    result = on(wrong, "explore")
    ((path, _),) = found(project)
    assert result.status == 1 and needs in result.out
    assert [on(server, "replay", path).status for server in (wrong, "no")] == [1, 0]


def test_a_failure_that_comes_and_goes_has_its_rate_and_is_replayed_often_enough(on, project):
    assert re.search("it failed in [2-7] of 8 repeats", on("flaky:20", "explore").out)
    assert found(project)[0][1].plays > 4 and on("flaky:20", "replay", "found").status == 1


def test_a_refusal_that_the_baseline_does_not_share_is_a_finding(on):
    assert "the candidate refused a request" in on("mute", "explore", "--shrink=0").out


def test_a_known_trial_that_fails_in_another_way_is_new(on):
    on("prompt:20", "explore", "--out=first")
    result = on("dies:20", "explore", "--known=first", "--shrink=0")
    assert result.status == 1 and "the candidate crashed" in result.out


def test_a_servers_script_holds_no_secret_and_says_what_its_command_said(project, monkeypatch):
    monkeypatch.setenv("SPECPARITY_API_KEY", "first-key")
    words = ["echo", "~/m", '{"$ref": 1}', "a'b; c", "-c", "x first-key", "--api-key", "k2", "k3", "--port={port}"]
    env = '{ GH_TOKEN = "k4", PROXY = "http://me:k5@host" }'
    (project.root / "c.toml").write_text(f'engine = "vllm"\n[candidate]\ncommand = {json.dumps(words)}\nenv = {env}')
    config = load_config(Options(config=project.root / "c.toml"))
    script = reproduction._server(config.candidate.command, config, config.settings, 80)
    assert not re.search("first-key|k[2-5]", script.replace(str(project.root), ""))
    printed = subprocess.check_output(["sh", "-c", script], env={"SECRET": "S", "HOME": "/h"}, text=True)
    assert printed == """/h/m {"$ref": 1} a'b; c -c x S --api-key S S --port=80\n"""


def test_acceptance_that_decays_is_found(on):
    assert "acceptance decays" in on("aging:40", "explore", "--scenarios=34", "--keep-going", "--shrink=0").out


def test_the_reproduction_runs_without_specparity(on, project):
    on("prompt:60", "explore")
    ((path, trial),) = found(project)
    folder, answers = path.with_suffix(""), []
    for script in ("serve.sh", "baseline.sh"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with subprocess.Popen(["sh", folder / script, str(port)]) as server:
            while server.poll() is None and subprocess.call(["curl", "-s", f"127.0.0.1:{port}"]):
                time.sleep(0.05)
            printed = subprocess.check_output(["sh", folder / "requests.sh", f"http://127.0.0.1:{port}"], text=True)
            server.terminate()
        answers.append(json.loads(printed.partition(": ")[2]))
    assert len({str(answer.get("tokens") or answer["choices"]) for answer in answers}) == 2
    assert "a greedy token" in trial.cause and (folder / "README.md").read_text().startswith(f"# {trial.cause}\n")


def test_a_waived_bug_neither_stops_it_nor_hides_another(on, project):
    (project.root / "waivers.toml").write_text(WAIVER + '"a penalty"')
    result = on("penalty", "explore", "--waivers=waivers.toml")
    assert result.status == 0 and "waived: Known (here)" in result.out
    assert "needs only one request" in on("both:60", "explore", "--waivers=waivers.toml").out
    (project.root / "waivers.toml").write_text(WAIVER + '"a penalti"')
    assert "needs 'a penalti', which is neither" in on("no", "explore", "--waivers=waivers.toml").err


def test_a_bug_of_draft_models_is_known_for_the_target_as_its_own_drafter():
    bug = Known("a claim", ("drafter=draft_model",), "a label")
    assert bug.comes_with(Settings(drafter="target")) and not bug.comes_with(Settings(drafter="eagle"))


def test_a_baseline_that_crashes_before_the_first_scenario_is_named(on):
    result = on("no", "explore", baseline="dies:1")
    assert result.status == 3 and "specparity: baseline: " in result.err


def test_a_baseline_that_is_too_noisy_is_named(on, monkeypatch):
    monkeypatch.setattr(session, "open_subject", Mock(side_effect=NotExercised("it is too noisy")))
    result = on("no", "explore")
    assert (result.status, result.err) == (3, "specparity: it is too noisy\n")


def test_a_server_is_not_first_asked_with_a_prompt_of_one_token():
    player = SimpleNamespace(subject=SimpleNamespace(prompts=SimpleNamespace(short=((0,), (5, 6), (7, 8, 9)))))
    assert ServerPlayer.least(player, Settings()).scenario.requests[0].prompt == (5, 6)


def test_a_baseline_may_crash_again_and_again(tmp_path):
    command = json.dumps([*SERVER, "0", "dies:30"])
    sides = "".join(f"[{side}]\ncommand = {command}\n" for side in ("baseline", "candidate"))
    (path := tmp_path / "pair.toml").write_text(f'engine = "llamacpp"\n{sides}')
    with closing(ServerPool(load_config(Options(config=path)), baseline_optional=False)) as pool:
        for _ in range(MAX_RESTARTS + 2):
            pool.forgive()
            with pytest.raises(EngineError, match="broke off"):
                pool.baseline().generate(Call(Request("long", (97,) * 40, 1)))


def test_two_bugs_with_one_claim_are_two_findings_and_known_the_next_time(on, project):
    on("penalty", "explore", "--out=first")
    again = on("penalty", "explore", "--known=first", "--seed=1")
    assert again.status == 0 and "still fails: first/" in again.out and len(found(project)) == 1
    assert "needs only one request" in on("both:60", "explore", "--known=first").out
    assert "no longer fails: first/" in on("no", "explore", "--known=first", "--scenarios=9").out


def test_run_narrows_a_servers_failure(on, project):
    result = on("prompt:60", "run", "test_conversation", "--narrow-to=found")
    ((_, trial),) = found(project)
    assert "--config=pair.toml" in result.out and 60 < len(trial.scenario.requests[0].prompt) < 80
    assert (
        "needs a stream and one request" in on("stream", "run", "test_chunks_join_to_the_whole_answer", "--narrow").out
    )


def test_narrowing_keeps_its_failure_and_leaves_the_settings_to_the_last():
    usual, played = Settings(), []
    requests = [Request(name, (5,) * 8, 8) for name in "abcd"]

    def play(trial):
        played.append(trial)
        if {"a", "c"} <= {one.id for one in trial.scenario.requests} and trial.settings.topk > 1:
            raise Failure(Finding(Phase.ACCEPT, "this"))
        raise Stalled("candidate: no answer") if len(played) % 2 else Failure(Finding(Phase.ACCEPT, "another"))

    trial = Trial(Settings(topk=4, graphs=True), Scenario.together(*requests))
    narrowing = ServerNarrowing(play, plainest(usual, ["topk", "graphs"]))
    narrowed = narrowing.narrow(trial, Failure(Finding(Phase.ACCEPT, "this")), 60)
    assert narrowed.needs == "needs topk > 1 and two requests; it failed in 3 of 3 repeats"
    assert all(len(one.scenario.requests) == 2 for one in played if one.settings != trial.settings)


def test_a_slow_start_leaves_time_to_repeat_a_failure_that_needs_a_used_server(monkeypatch):
    server, failure = SimpleNamespace(now=0, plays=1), Failure(Finding(Phase.PREFILL, "a slot is not cleared"))
    monkeypatch.setattr(server_narrowing.time, "monotonic", lambda: server.now)

    def play(trial):
        server.now, server.plays = server.now + (1 if server.plays else 500), server.plays + 1
        if server.plays > 1:
            raise failure

    narrowing = ServerNarrowing(play, {}, restart=lambda: setattr(server, "plays", 0))
    trial = Trial(Settings(), Scenario.together(*(Request(name, (5,), 1) for name in "abcd")))
    assert narrowing.narrow(trial, failure, 100).needs == "needs only one request; it failed in 7 of 8 repeats"


def test_only_settings_with_flags_are_drawn(tmp_path):
    write_ready(tmp_path)
    config = load_config(Options(config=tmp_path / "vllm.toml"))
    drawn = Starts(config, SeededRandom(0), lambda one: one.drafter == "draft_model").draw(16)
    assert len(drawn) == 16 and {one.topk for one in drawn} == {1} and len({one.chunk_size for one in drawn}) == 3
    assert all(config.candidate.command.render(one) for one in drawn)
    assert sum(one.drafter == "draft_model" for one in drawn) < 6


def test_a_replay_file_keeps_its_queries(project):
    chat = Chat((Message("user", "é\n"),))
    queries = (
        Query(chat, 4, stream=True, schema={"type": "null"}),
        Query("a", 2, choice=("b",), fields={"stop": None}),
    )
    path = save_trial(trial := Trial(Settings(), Scenario(()), queries), "", project.root)
    assert load_trial(path) == trial
    assert "a query in text needs a server" in project.cli("replay", path).out
    path.write_text(path.read_text().replace('"role"', '"rol"'))
    assert "queries[0].prompt.messages[0].rol" in project.cli("replay", path).err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--known=x"], "--known is for exploring another engine"),
        (["--baseline=127.0.0.1:1", "--candidate=127.0.0.1:2", "--known=x"], "--known x is not a folder"),
    ],
)
def test_bad_flags_name_their_cause(project, flags, cause):
    result = project.cli("explore", *flags)
    assert result.status == 2 and cause in result.err


@pytest.mark.parametrize(("length", "left"), [(1, 1), (9, 2)])
def test_a_prompt_of_one_token_is_kept_only_by_a_bug_that_needs_it(length, left):
    def play(trial):
        if len(trial.scenario.requests[0].prompt) == 1 or length > 1:
            raise Failure(Finding(Phase.ACCEPT, "wrong"))

    trial = Trial(Settings(), Scenario.together(Request("a", tuple(range(3, 3 + length)), 4)))
    with pytest.raises(Failure) as caught:
        play(trial)
    narrowed = ServerNarrowing(play, {}).narrow(trial, caught.value, 60)
    assert len(narrowed.trial.scenario.requests[0].prompt) == left
    assert ("a prompt of one token" in narrowed.needs) == (length == 1)
    if length == 1:
        play(Known.found(narrowed, "").avoided(trial))
