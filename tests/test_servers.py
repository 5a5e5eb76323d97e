"""Servers that are busy, lose their port, fail to start or leave workers behind, and what their clients need."""

# ruff: noqa: F811

import copy
import json
import pickle
import shlex
import socket
import sys
import threading
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from test_clients import ToyClient, toy_tokenizer
from test_outside import LOOP, ONE, TOY, alive, commands, configured, output, pair, pids  # noqa: F401
from test_outside_runs import PARITY, SCORES, judge, serve  # noqa: F401
from toy_server import Server, Toy, serving

from specparity.engine.errors import InputError
from specparity.harness import Call, Connection, Feature, Request, Sampling
from specparity.harness.clients import web
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.clients.llamacpp import LlamaCppClient
from specparity.harness.clients.openai.client import OpenAIClient
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import EngineError, NotExercised, Unsupported
from specparity.harness.drivers.served.config import load_config
from specparity.harness.judging.open import open_subject


class TestBusy:
    @pytest.fixture
    def pauses(self, monkeypatch):
        """The clock of the HTTP layer moves only by its own pauses."""
        taken = []
        monkeypatch.setattr(web, "time", SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken), time=int))
        return taken

    @pytest.mark.parametrize("status", [429, 503])
    @pytest.mark.parametrize(
        ("header", "least"), [("7", 7), (formatdate(30, usegmt=True), 30), (None, 0.1), ("soon", 0.1), ("nan", 0.1)]
    )
    def test_a_request_is_sent_again_when_the_server_says(self, pair, pauses, status, header, least):
        subject, _, candidate = pair()
        candidate.busy += [(status, header)] * 2
        assert output(subject).acceptance.accepted
        assert len(pauses) == 2 and all(least <= pause < least + 1 for pause in pauses)

    @pytest.mark.parametrize("header", ["50", "86400", "inf"])
    def test_the_wait_is_bounded(self, pair, pauses, header):
        subject, _, candidate = pair()
        candidate.busy += [(429, header)] * 9
        with pytest.raises(EngineError, match=r"HTTP 429.*try again.*stays busy beyond 120 s"):
            output(subject)
        assert sum(pauses) <= 120

    def test_a_server_that_is_loading_gets_longer_than_a_request(self, pair, pauses):
        subject, _, _ = pair(candidate={"busy": [(503, "100")] * 5})
        assert output(subject).tokens and sum(pauses) >= 500

    def test_so_does_one_that_already_lists_its_models(self, pauses):
        with serving(dialect="text") as server, closing(web.Web(Connection(url=server.url))) as client:
            client.get("/v1/models")
            server.toy.busy = [(503, "100")] * 5
            assert client.get("/v1/models") and sum(pauses) >= 500


def launcher(tmp_path, code):
    """A candidate whose command runs `code`, with `port` and `start`, which counts from 0, and then becomes a toy."""
    (tmp_path / "launch.py").write_text(
        "import os, socket, subprocess, sys, time\nfrom pathlib import Path\n"
        "port = sys.argv[-2]\nstart = len(list(Path().glob('start-*')))\nPath(f'start-{start}').write_text(port)\n"
        f"{code}\nos.execv(sys.argv[1], sys.argv[1:])\n"
    )
    words = [sys.executable, "launch.py", *shlex.split(TOY), "drafts=4"]
    return f'start_timeout = 30\n[baseline]\ncommand = "{TOY}"\n[candidate]\ncommand = {json.dumps(words)}\n'


@pytest.mark.parametrize("answers", [True, False], ids=["a server", "a bound socket"])
def test_a_server_that_loses_its_port_starts_again_on_another(tmp_path, answers):
    stranger, stack, done = Toy(), ExitStack(), threading.Event()

    def take_the_port():
        while not done.wait(0.01):
            if port := (tmp_path / "start-0").exists() and (tmp_path / "start-0").read_text():
                if answers:
                    server = stack.enter_context(Server(stranger, int(port)))
                    stack.callback(server.shutdown)
                    threading.Thread(target=server.serve_forever, daemon=True).start()
                else:
                    stack.enter_context(socket.socket()).bind(("127.0.0.1", int(port)))
                    (tmp_path / "taken").touch()
                return

    threading.Thread(target=take_the_port, daemon=True).start()
    stack.callback(done.set)
    text = launcher(tmp_path, "while start == 0 and not Path('taken').exists(): time.sleep(0.01)")
    with stack, closing(open_subject(configured(tmp_path, text))) as subject:
        assert output(subject).acceptance.accepted and stranger.bodies == []


def test_a_command_may_have_its_server_run_by_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr("specparity.harness.drivers.served.process.Server._may_be_listening", lambda server: False)
    with closing(open_subject(configured(tmp_path, commands()))) as subject:
        assert output(subject).acceptance.accepted


def test_a_chosen_port_is_not_one_that_the_kernel_hands_out(tmp_path):
    open_subject(configured(tmp_path, launcher(tmp_path, ""))).close()
    assert int((tmp_path / "start-0").read_text()) < 32768


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_workers_in_sessions_of_their_own_end_with_the_run(tmp_path):
    worker = "setsid sh -c 'trap \"\" TERM; exec sleep 60' > /dev/null 2>&1 & echo pid $!"
    code = (
        "print('pid', subprocess.Popen(['sleep', '60'], start_new_session=True).pid, flush=True)\n"
        f"subprocess.run({worker!r}, shell=True)"
    )
    open_subject(configured(tmp_path, launcher(tmp_path, code))).close()
    started = pids(tmp_path, "candidate")
    assert len(started) == 3 and not any(map(alive, started))


@pytest.mark.parametrize(
    ("printed", "quoted"),
    [
        ("Traceback:\n  raise ValueError(x)\n(Core) ERROR ValueError: no room\nleaked 3 types", "ValueError: no room"),
        (
            "WARNING ImportError: optional\nImportError: harmless\nKeyError: 'a'\nRuntimeError: See root cause above",
            "KeyError: 'a'; earlier: ImportError: harmless",
        ),
        (
            "ValidationError: 1 for X\n  Value error, too deep\n  See the manual",
            "Value error, too deep; earlier: ValidationError: 1 for X",
        ),
        ("error: unknown flag\nusage: serve", "error: unknown flag"),
    ],
)
def test_a_failed_start_quotes_the_exception(tmp_path, printed, quoted):
    with pytest.raises(EngineError, match=rf"status 1, after: {quoted} \(see"):
        open_subject(configured(tmp_path, launcher(tmp_path, f"sys.exit({printed!r})")))


def test_a_key_in_the_arguments_stays_out_of_a_servers_log(tmp_path):
    text = launcher(tmp_path, "print('got', 'made-up' + '-secret', flush=True)")
    options = configured(tmp_path, text, candidate_args='{"api_key": "made-up-secret"}')
    with closing(open_subject(options)) as subject:
        log = subject.pool.logs / "candidate.log"
    assert "got ***" in log.read_text()


def test_a_date_among_the_arguments_is_sent_as_text(tmp_path):
    config = load_config(configured(tmp_path, launcher(tmp_path, "") + "args = {when = 2020-01-01, scale = 1.0}"))
    assert repr(config.candidate.connection.args) == "{'when': '2020-01-01', 'scale': 1.0}"


class Choosy(LlamaCppClient):
    refusals = ("cannot be combined",)


@pytest.mark.parametrize(("reason", "error"), [("trees cannot be combined", Unsupported), ("no memory", EngineError)])
def test_only_a_refusal_by_design_is_unsupported(tmp_path, reason, error):
    text = launcher(tmp_path, f"if sys.argv[-1] == 'trees': raise ValueError({reason!r})")
    options = configured(tmp_path, f"{text}flags.topk = {{1 = '', 4 = 'trees'}}", engine="test_servers:Choosy")
    with closing(open_subject(options)) as subject:
        subject.pool.close()
        for _ in range(2):
            with pytest.raises(error, match=f"ValueError: {reason}"):
                output(subject, topk=4)
        assert output(subject).tokens and len(list(tmp_path.glob("start-*"))) == 3


@pytest.mark.parametrize("name", ["localhost", "LOCALHOST.", "[::1]", "0.0.0.0"])
def test_one_server_under_two_names_of_this_machine_is_refused(serve, name, monkeypatch):
    monkeypatch.setattr(web.Web, "get", lambda *_: pytest.fail("a request was about to be sent"))
    url = serve()
    with pytest.raises(InputError, match="the same server"):
        open_subject(Options(engine="openai", baseline=url, candidate=url.replace("127.0.0.1", name)))


def test_one_server_behind_two_addresses_is_told_by_its_cache():
    with (
        serving(dialect="ids", shows_acceptance=False) as first,
        serving(dialect="ids", shows_acceptance=False) as second,
    ):
        options = Options(engine="openai", baseline=first.url, candidate=second.url, assume_speculation=True)
        open_subject(options).close()
        second.toy = first.toy
        with pytest.raises(InputError, match="the same server"):
            open_subject(options)
        open_subject(replace(options, candidate_args='{"drafts": 4}')).close()


class OneAtATime(ToyClient):
    concurrent = False
    calls = []  # noqa: RUF012

    def __getattribute__(self, name):
        if name in ("describe", "tokenizer", "generate", "score", "stated", "passes", "without_speculation", "close"):
            method = super().__getattribute__(name)
            return lambda *args: self._note(name) or method(*args)
        return super().__getattribute__(name)

    def __init__(self, connection):
        super().__init__(connection)
        self._note("constructor")

    def without_speculation(self):
        return OneAtATime(Connection(role="baseline"))

    def _note(self, name):
        self.calls.append((self.connection.role, name, threading.current_thread()))


@pytest.fixture
def noted(monkeypatch):
    monkeypatch.setattr(OneAtATime, "calls", [])
    with closing(open_subject(Options(engine="test_servers:OneAtATime", candidate_args='{"drafts": 4}'))) as subject:
        output(subject)
    return OneAtATime.calls


def test_a_client_that_is_not_concurrent_stays_on_one_thread(noted):
    assert {name for _, name, _ in noted} >= {"constructor", "describe", "generate", "score", "stated", "close"}
    assert len({thread for _, _, thread in noted}) == 1


def test_the_baseline_that_a_candidate_supplies_is_described_first(noted):
    assert [name for role, name, _ in noted if role == "baseline"][:2] == ["constructor", "describe"]


@dataclass(frozen=True)
class LaterSampling(Sampling):
    min_p: float = 0.0


class TestDroppedFields:
    @pytest.mark.parametrize(
        ("changes", "name"),
        [
            ({"sampling": Sampling(frequency_penalty=1.0)}, "frequency_penalty"),
            ({"sampling": Sampling(0.5, top_k=3)}, "temperature, top_k"),
            ({"options": (("x", "1"),)}, "options"),
            ({"logprobs": 0}, "logprobs"),
            ({"stop_strings": ("a",)}, "stop_strings"),
        ],
    )
    def test_a_field_that_a_users_client_never_reads_is_named(self, changes, name):
        with pytest.raises(Unsupported, match=f"does not send the request's {name}$"):
            CheckedClient(ToyClient(Connection())).generate(Call(LOOP).asking(**changes))

    def test_a_feature_that_it_lists_and_drops_is_not_exercised(self):
        client = ToyClient(Connection())
        guard = CheckedClient(client, info=replace(client.describe(), features=frozenset({Feature.PENALTIES})))
        with pytest.raises(NotExercised, match="frequency_penalty"):
            guard.generate(Call(LOOP).asking(sampling=Sampling(frequency_penalty=1.0)))

    def test_so_is_an_adapter(self):
        with pytest.raises(Unsupported, match="request's adapter"):
            CheckedClient(ToyClient(Connection())).generate(Call(LOOP, "lora"))

    @pytest.mark.parametrize(("kind", "dialect"), [(LlamaCppClient, "llamacpp"), (OpenAIClient, "text")])
    def test_a_field_that_is_added_later_cannot_be_forgotten(self, serve, kind, dialect):
        engine = CheckedClient(kind(Connection(url=serve(dialect=dialect))))
        with pytest.raises(Unsupported, match="request's min_p"):
            engine.generate(Call(Request("r", engine.encode("ab ab"), 2, sampling=LaterSampling(min_p=0.1))))

    def test_a_field_without_effect_may_go_unread(self):
        call = Call(replace(LOOP, ignore_eos=True, conversation="c", sampling=Sampling(seed=1, top_k=4)), cache="key")
        engine = CheckedClient(ToyClient(Connection()))
        tokens = engine.generate(call).tokens
        engine.info = replace(engine.info, eos_tokens=tokens[-1:])
        with pytest.raises(Unsupported, match="request's ignore_eos"):
            engine.generate(call)

    @pytest.mark.parametrize("take", [asdict, vars, repr, copy.copy, pickle.dumps])
    def test_a_client_may_pass_the_request_on_whole(self, take):
        taken, request = [], replace(LOOP, sampling=Sampling(presence_penalty=1.0), stop_strings=("zz",))

        class Forwarding(ToyClient):
            def generate(self, call):
                taken.append(take(call.request))
                return super().generate(call)

        assert CheckedClient(Forwarding(Connection())).generate(Call(request)).tokens
        assert (pickle.loads(taken[0]) == request) if take is pickle.dumps else taken == [take(request)]


class TestTensorRT:
    """Its baseline lists logprobs by text, and its candidate none."""

    BOTH = {"dialect": "trt"}  # noqa: RUF012

    def test_the_baselines_scores_judge_a_noisy_precision(self, judge, project, tmp_path):
        flags = f"--model={toy_tokenizer(tmp_path)}", "--precision=bf16", PARITY
        assert judge(*flags, SCORES, both=self.BOTH, noise=0.1).status == 0
        assert sorted(project.verdicts().values()) == ["unsupported", "within_noise"]
        assert judge(*flags, "test_speculation_matches_plain", both=self.BOTH, flaw="accepts_near").status == 1

    @pytest.mark.parametrize("baseline", ["trt", "logprobs"])
    def test_without_ids_both_sides_cut_their_text_alike(self, judge, project, baseline):
        assert judge(PARITY, "--precision=f32", both={"dialect": baseline}, dialect="trt").status == 0
        assert list(project.verdicts().values()) == ["passed"]

    def test_the_candidate_is_never_asked_for_logprobs(self, pair):
        _, _, candidate = pair(self.BOTH)
        assert candidate.bodies and not any("logprobs" in body for _, body in candidate.bodies)

    @pytest.fixture
    def baseline(self, serve, tmp_path):
        return CheckedClient(OpenAIClient(Connection("baseline", serve(**self.BOTH), toy_tokenizer(tmp_path))))

    def test_a_token_that_shares_its_text_is_not_judged_by_it(self, baseline):
        assert ord("!") not in dict(baseline.score(Call(LOOP), b"!", [0])[0])
        with pytest.raises(Unsupported, match="token 200 shares its text"):
            baseline.score(Call(LOOP), [200], [0])

    def test_sampling_from_all_tokens_is_not_refused(self, baseline):
        assert baseline.generate(Call(LOOP).asking(sampling=Sampling(1.0))).tokens


def test_upkeep_that_needs_another_key_is_unsupported():
    with serving(key="admin") as server, closing(web.Web(Connection(url=server.url))) as client:
        with pytest.raises(Unsupported, match="needs an admin key"):
            client.tell("/pause_generation", {})
        with pytest.raises(EngineError, match="HTTP 401"):
            client.post("/completion", {})
