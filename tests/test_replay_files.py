"""Replay files keep a trial exactly, and a damaged one gets a line that names the cause."""

import json

import pytest

from specparity.engine.errors import InputError
from specparity.harness import (
    Abort,
    Automaton,
    Evict,
    LoadAdapter,
    Request,
    Sampling,
    Scenario,
    Settings,
    Submit,
    UnloadAdapter,
    Wait,
)
from specparity.harness.judging.trial import MOST_BYTES, MOST_EVENTS, Trial, find_replay_files, load_trial, save_trial

RICH = Request(
    'é "1"',
    (5, 9),
    4,
    "x",
    Sampling(0.6, top_k=3, seed=-1, frequency_penalty=-1.5, draws=((0.0, 1 - 2**-53),)),
    stop_strings=("\n\0\ufffd",),
    logprobs=0,
    constraint=Automaton((((3, 0), (4, 0)),)),
)
EVENTS = (LoadAdapter("x", "lora_a"), Submit(RICH), Wait(0), Abort(RICH.id), Wait(), Evict("draft"), UnloadAdapter("x"))
TRIAL = Trial(Settings(drafter=None, graphs=True, graph_sizes=(1, 3)), Scenario(EVENTS))


def edited(events=(), request=(), **top):
    submit = {"submit": {"id": "a", "prompt": [5], "max_new_tokens": 2, **dict(request)}}
    return json.dumps({"kind": "specparity replay", "schema": 1, "events": [submit, *events], **top})


def test_a_trial_comes_back_exactly(tmp_path):
    path = save_trial(TRIAL, "a note", tmp_path)
    assert load_trial(path) == TRIAL
    assert save_trial(TRIAL, "another note", tmp_path) == path


def test_an_editor_may_save_it_in_its_own_way(tmp_path):
    path = save_trial(TRIAL, "", tmp_path)
    text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True, ensure_ascii=False)
    path.write_text(text.replace('"max_new_tokens": 4', '"max_new_tokens": 4.0'), "utf-8-sig", newline="\r\n")
    assert load_trial(path) == TRIAL


DAMAGE = {
    "line 1: not JSON": edited()[:-9],
    "no replay file": '{"schema": 1, "cases": []}',
    "has schema 2, and this release reads schema 1": edited(schema=2, settings={"new_axis": 1}),
    "unknown key 'settings.top_k'; did you mean topk": edited(settings={"top_k": 2}),
    "unknown key 'setting'": edited(setting={}),
    "settings.graphs must be true or false": edited(settings={"graphs": "false"}),
    "settings.topk must be a whole number": edited(settings={"topk": True}),
    "proposes chains only": edited(settings={"drafter": "ngram", "topk": 2}),
    "may not name code": edited(settings={"attention": "my_kernels:attention"}),
    "events[0].submit.prompt[1] must be a whole number": edited(request={"prompt": [5, 1.5]}),
    "temperature must be a finite number": edited(request={"sampling": {"temperature": float("nan")}}),
    "events[1].evict.cache must be 'target', 'draft' or 'state'": edited([{"evict": {"cache": "kv"}}]),
    "events[1].abort.request_id is missing": edited([{"abort": {}}]),
    "'b' is aborted but not submitted": edited([{"abort": {"request_id": "b"}}]),
    "'schema' stands 2 times": edited()[:-1] + ', "schema": 1}',
    "submits no request": '{"kind": "specparity replay", "schema": 1, "events": []}',
    "nested too deeply": "[" * 100_000,
    "larger than 4 MiB": edited(note=" " * MOST_BYTES),
    "events are above the limit": edited([{"wait": {}}] * MOST_EVENTS),
    "the requests' tokens: 1,000,000,001 is above": edited(request={"max_new_tokens": 10**9}),
    "a wait's steps": edited([{"wait": {"steps": 10**12}}]),
    "tokens of a full batch": edited(settings={"graphs": True, "graph_sizes": [10**6]}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(tmp_path, cause):
    path = tmp_path / "case.json"
    path.write_text(DAMAGE[cause])
    with pytest.raises(InputError) as refusal:
        load_trial(path)
    assert cause in str(refusal.value) and str(refusal.value).startswith(str(path)) and "\n" not in str(refusal.value)


def test_a_folder_stands_for_its_visible_json_files(tmp_path):
    with pytest.raises(InputError, match="holds no replay file"):
        find_replay_files([tmp_path])
    for name in ("b.JSON", "a.json", "._a.json", "README.md"):
        (tmp_path / name).touch()
    assert [path.name for path in find_replay_files([tmp_path, tmp_path / "a.json"])] == ["a.json", "b.JSON"]
