"""The built-in clients pass the ready-made test, and it catches a client that is wrong."""

import json
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import toy_engine
from tokenizers import Tokenizer, decoders, models
from toy_server import serving

from specparity import golden
from specparity.engine.errors import InputError
from specparity.engine.requests import PARAMETERS, Output, Request, Sampling
from specparity.engine.scenario import Scenario
from specparity.harness.checks.asserts.caching import surely_cached
from specparity.harness.clients import llamacpp, parameters
from specparity.harness.clients.calls import Call
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.clients.client import Client, Connection
from specparity.harness.clients.llamacpp import LlamaCppClient
from specparity.harness.clients.openai.client import OpenAIClient
from specparity.harness.clients.registry import find_client
from specparity.harness.clients.transformers import TransformersClient
from specparity.harness.clients.web import root_url
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import EngineError
from specparity.harness.judging.open import open_subject
from specparity.harness.plugin.conformance import ClientTests

TINY = Path(golden.__file__).parent / "models"


def toy_tokenizer(folder):
    vocab = {"<|endoftext|>": 0} | {chr(n) if n < 128 else f"<0x{n:02X}>": n for n in range(1, 256)}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    return str(folder)


class Served(ClientTests):
    """With each feature listed, so that a skip cannot hide one that was not found."""

    __test__ = False
    kind, dialect, features = OpenAIClient, "", ""

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        with serving(dialect=cls.dialect, loras=2 * ("lora" in cls.features)) as server:
            client = cls.kind(Connection(url=server.url, model=toy_tokenizer(tmp_path_factory.mktemp("toy"))))
            yield CheckedClient(client, "float32")
            client.close()

    def test_the_features_are_found(self, engine):
        assert engine.info.features == set(f"abort penalties routes {self.features}".split())


class TestLlamaCpp(Served):
    __test__ = True
    kind, dialect = LlamaCppClient, "llamacpp"
    features = "acceptance prefix_cache stop_strings logprobs sampling seed lora"

    def test_penalized_scores_are_the_engines_own(self, engine, call):
        call = call.asking(sampling=Sampling(repetition_penalty=1.7, presence_penalty=0.5), logprobs=1)
        done = toy_engine.Engine().run(toy_engine.Job([*call.request.prompt], 6, repetition=1.7, presence=0.5))
        for row, shaped in zip(engine.score(call, done.tokens, range(6)), done.shaped, strict=True):
            assert all(score == pytest.approx(shaped[token], abs=1e-3) for token, score in row)

    def test_no_hit_is_required_of_a_prompt_that_a_hybrid_does_not_save(self, engine):
        assert surely_cached(engine.info) > 64

    @pytest.mark.parametrize(("drafters", "judged"), [("none,ngram-mod", False), ("none,ngram-simple", True)])
    def test_acceptance_is_not_judged_if_the_drafter_remembers_requests(self, monkeypatch, drafters, judged):
        with serving(dialect="llamacpp") as server, closing(LlamaCppClient(Connection(url=server.url))) as client:
            post = client._web.post

            def naming(route, body):
                reply = post(route, body)
                reply.get("generation_settings", {})["speculative.types"] = drafters
                return reply

            monkeypatch.setattr(client._web, "post", naming)
            client.describe()
            assert (not client.acceptance_settings()) == judged

    @pytest.mark.parametrize(("args", "chunk"), [({}, 0), ({"n_cache_reuse": 8}, 8)])
    def test_no_request_takes_shifted_kv_unless_the_user_asks(self, monkeypatch, call, args, chunk):
        with (
            serving(dialect="llamacpp") as server,
            closing(LlamaCppClient(Connection(url=server.url, args=args))) as client,
        ):
            info, answer, chunks = client.describe(), client._web.answer, set()

            def noting(route, body):
                chunks.add(body.get("n_cache_reuse"))
                return answer(route, body)

            monkeypatch.setattr(client._web, "answer", noting)
            client.score(call, client.generate(call).tokens, [0, 1], info)
        assert chunks == {chunk}

    def test_a_score_never_makes_a_slot_step_back_from_its_end(self, monkeypatch):
        with serving(dialect="llamacpp") as server, closing(LlamaCppClient(Connection(url=server.url))) as client:
            info, answer, cached = client.describe(), client._web.answer, []

            def noting(route, body):
                cached.append(body["cache_prompt"])
                return answer(route, body)

            monkeypatch.setattr(client._web, "answer", noting)
            client.score(Call(Request("r", (65, 66, 67, 68), 2), cache="key"), (69, 70), (0, 0, 1), info)
        assert cached == [False, False, True]

    def test_the_reproduction_sends_the_same_request(self, engine, call):
        output = engine.generate(call.asking(stop_strings=("'; echo \"$(x)",)))
        again = subprocess.run(f"no_proxy=* {output.reproduce}", shell=True, capture_output=True, check=True)
        assert tuple(json.loads(again.stdout)["tokens"]) == output.tokens


class TestOpenAIWithIds(Served):
    __test__ = True
    dialect, features = "ids", "acceptance prefix_cache stop_strings stop_tokens logprobs sampling seed lora"


class TestOpenAIThatRefusesUnknownFields(Served):
    __test__ = True
    dialect, features = "trt", "acceptance stop_tokens"


class TestOpenAIWithTextAndLogprobs(Served):
    __test__ = True
    dialect, features = "logprobs", "acceptance logprobs"


class TestOpenAIWithTextOnly(Served):
    __test__ = True
    dialect = "text"


class TestOpenAIWithChatsOnly(Served):
    __test__ = True
    dialect = "chat"


def test_a_server_that_shows_no_hits_is_still_started_cold(tmp_path):
    with serving(dialect="ids", shows_hits=False) as server:
        engine = CheckedClient(OpenAIClient(Connection(url=server.url, model=toy_tokenizer(tmp_path))))
        outputs = [engine.generate(Call(Request("r", (97, 98), 2))) for _ in range(2)]
    assert len({body.get("cache_salt") for _, body in server.toy.bodies[-2:]}) == 2
    assert Feature.PREFIX_CACHE not in engine.info.features and outputs[1].cached_tokens is None


def test_the_probe_for_hits_fits_a_short_context(tmp_path):
    with serving(dialect="ids", context=112) as server:
        info = OpenAIClient(Connection(url=server.url, model=toy_tokenizer(tmp_path))).describe()
    assert Feature.PREFIX_CACHE in info.features


class ToyClient(Client):
    """A user's own adapter."""

    def describe(self):
        return EngineInfo("toy", "1", "toy", frozenset({Feature.STOP_TOKENS}), "float32", (toy_engine.EOS,))

    def tokenizer(self):
        return toy_engine

    def generate(self, call):
        request = call.request
        job = toy_engine.Job([*request.prompt], request.max_new_tokens, stop_tokens=(0, *request.stop_tokens))
        done = toy_engine.Engine(**self.connection.args).run(job)
        return Output(tuple(done.tokens), "length" if done.reason == "limit" else "stop")


class TestOwnClient(ClientTests):
    def make_client(self):
        return ToyClient(Connection())


@pytest.mark.parametrize(
    ("spoil", "test"),
    [
        (lambda call, out: replace(out, tokens=call.request.prompt + out.tokens), "an_output_holds"),
        (lambda call, out: replace(out, tokens=out.tokens[:-1]) if call.request.stop_tokens else out, "a_stop_token"),
    ],
)
def test_the_ready_made_test_catches_a_wrong_client(spoil, test):
    class Wrong(ToyClient):
        def generate(self, call):
            return spoil(call, super().generate(call))

    engine = CheckedClient(Wrong(Connection()))
    call = Call(Request("r", engine.encode("one two three one two"), 8))
    method = next(getattr(ClientTests(), name) for name in dir(ClientTests) if test in name)
    arguments = {"engine": engine, "call": call, "greedy": engine.generate(call)}
    with pytest.raises(AssertionError, match=r"\d"):  # pytest does not explain the asserts of an installed package
        method(**{name: arguments[name] for name in method.__code__.co_varnames[1 : method.__code__.co_argcount]})


def test_numpy_tokens_are_tokens():
    class Arrays(ToyClient):
        def generate(self, call):
            return Output(np.array([5, 9]), "length")

    assert json.dumps(CheckedClient(Arrays(Connection())).generate(Call(Request("r", (1,), 2))).tokens) == "[5, 9]"


class Careless(ToyClient):
    """Raises its key from the method that its arguments name."""

    def without_speculation(self):
        self._slip("without_speculation")
        return ToyClient(Connection(role="baseline"))

    def stated(self):
        return self._slip("stated") or {}

    def generate(self, call):
        self._slip("generate")

    def _slip(self, method):
        if method == self.connection.args["method"]:
            raise RuntimeError("hunter2")


@pytest.mark.parametrize("method", ["without_speculation", "stated", "generate"])
def test_an_own_adapters_exception_shows_its_line_and_no_key(monkeypatch, method):
    monkeypatch.setenv("SPECPARITY_API_KEY", "hunter2")
    options = Options(engine="test_clients:Careless", candidate_args=json.dumps({"method": method}))
    message = r"RuntimeError: \$SPECPARITY_API_KEY \(test_clients.py, line \d+\)"
    with pytest.raises(EngineError, match=message), closing(open_subject(options)) as subject:
        subject.driver.run(subject.settings, Scenario.together(Request("r", (1,), 2)))


def test_llama_cpp_rows_end_where_the_server_leaves_one_out():
    def row(token):
        return {"id": token, "logprob": -1.0, "top_logprobs": [{"id": token, "logprob": -1.0}]}

    reply = {"tokens": [5, 6, 7, 8], "completion_probabilities": [row(5), row(8)], "stop_type": "limit"}
    output = llamacpp._output(Request("r", (1,), 4, logprobs=1), reply | {"content": "", "timings": {}}, "")
    assert output.logprobs == (-1.0, None, None, None)


@pytest.mark.parametrize("url", ["h:80", "http://h:80/", " http://h:80/v1 ", "http://h:80/v1/chat/completions"])
def test_a_url_may_be_typed_in_any_usual_way(url):
    assert root_url(url, "baseline") == "http://h:80"


@pytest.mark.parametrize(
    "url", ["", "ftp://h", "http://h:secret", "http://u:secret@h", "http://h?key=secret", "http://["]
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="baseline") as caught:
        root_url(url, "baseline")
    assert "secret" not in str(caught.value)


def test_a_client_is_found_by_name_by_entry_point_or_by_its_class(tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text(
        "[specparity.adapters]\nmine=test_clients:ToyClient"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert find_client("llamacpp") is LlamaCppClient
    assert find_client("mine") is find_client("test_clients:ToyClient") is ToyClient
    wrong = {"vlm": "unknown engine.*mine", "nope:X": "cannot be loaded", "json:loads": "not a subclass"}
    for name, message in (wrong | {"test_clients:Client": "lacks describe"}).items():
        with pytest.raises(InputError, match=message):
            find_client(name)


class TestTransformers:
    @pytest.fixture(scope="class")
    @classmethod
    def sides(cls):
        args = {"assistant_model": str(TINY / "dense"), "num_assistant_tokens": 3}
        client = TransformersClient(Connection(model=str(TINY / "dense"), args=args, adapters=(str(TINY / "lora_a"),)))
        candidate = CheckedClient(client)
        yield CheckedClient(client.without_speculation(), info=candidate.info), candidate
        client.close()

    CALL = Call(Request("r", tuple(range(40, 60)), 12, ignore_eos=True))

    def test_only_the_candidate_accepts_drafts(self, sides):
        plain, drafted = (side.generate(self.CALL) for side in sides)
        assert plain.tokens == drafted.tokens and len(plain.tokens) == 12
        assert (plain.acceptance.accepted, plain.acceptance.drafted) == (0, 0)
        assert drafted.acceptance.accepted > 0 and 1 + sum(n + 1 for n in drafted.acceptance.per_step) == 12

    @pytest.mark.parametrize(
        "call",
        [
            replace(CALL, adapter=str(TINY / "lora_a")),
            CALL.asking(sampling=Sampling(repetition_penalty=0.3)),
            CALL.asking(options=(("sequence_bias", "[[[77], 9.0]]"),)),
        ],
    )
    def test_scores_follow_what_shapes_the_output(self, sides, call):
        tokens = sides[0].generate(call).tokens
        assert tokens != sides[0].generate(self.CALL).tokens
        assert tuple(row[0][0] for row in sides[0].score(call, tokens, range(12))) == tokens

    def test_an_exception_is_an_engine_error_and_the_engine_goes_on(self, sides):
        with pytest.raises(EngineError, match=r"(?s)generate raised IndexError.*request:  python -c"):
            sides[1].generate(self.CALL.asking(prompt=(9999,)))
        assert sides[1].generate(self.CALL).tokens


def test_every_request_parameter_has_a_way_to_the_engines():
    """A new parameter is listed in clients/parameters.py, or every client translates it and it is added here."""
    translated = {"temperature", "top_k", "top_p", "seed", "draws", "ignore_eos", "logprobs", "prompt_logprobs"}
    assert PARAMETERS.keys() - parameters._NAMES.keys() == translated | {"constraint", "conversation", "options"}
