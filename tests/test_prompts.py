import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from toy_server import serving

from specparity.engine.errors import InputError
from specparity.harness.prompts import Chat, FolderTokenizer, Message, Prompt, read_prompts, text_prompts

HI = Chat((Message("user", "hi"),))
BRIEF = Chat((Message("system", "be brief"), *HI.messages))
TOOL = {"type": "function", "function": {"name": "weather"}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOL_TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments.city }}){% endfor %};{% endfor %}"
)
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}assistant:"


def contents(tmp_path, name, data):
    path = tmp_path / name
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return [prompt.content for prompt in read_prompts(path)]


def tokenizer_in(folder, template=TEMPLATE):
    vocab = {piece: n for n, piece in enumerate(["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": template, "bos_token": {"content": "<s>"}, "eos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return FolderTokenizer(folder)


@pytest.mark.parametrize(
    ("entry", "content"),
    [
        ("hi", "hi"),
        ({"prompt": "hi", "id": 3}, "hi"),
        ({"Prompt": "hi"}, "hi"),
        ({"input_ids": [5, 9], "prompt": "hi"}, (5, 9)),
        ({"prompt": [5, 9.0]}, (5, 9)),
        ([5, 9], (5, 9)),
        ([{"role": "user", "content": "hi"}], HI),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]}, HI),
        ({"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]}, HI),
        ({"question_id": 81, "turns": ["hi", "and now?"]}, HI),
        ({"custom_id": "a", "body": {"messages": [{"role": "user", "content": "hi"}]}}, HI),
        ({"instruction": "Translate.", "input": "hi", "output": "salut"}, "Translate.\n\nhi"),
        ({"instruction": "hi", "input": "", "output": "hello", "system": "", "history": []}, "hi"),
        (
            {"instruction": "b", "history": [["hi", "a"]]},
            Chat((*HI.messages, Message("assistant", "a"), Message("user", "b"))),
        ),
        ({"system": "be brief", "conversations": [{"from": "human", "value": "hi"}]}, BRIEF),
        ({"system_prompt": "be brief", "question": "hi"}, BRIEF),
        ({"system": "be brief", "messages": BRIEF.as_json()}, BRIEF),
        ({"messages": [*HI.as_json(), {"role": "assistant", "tool_calls": [CALL]}]}, HI),
    ],
)
def test_each_shape_reads_alike_in_every_container(tmp_path, entry, content):
    line = json.dumps(entry)
    assert contents(tmp_path, "a.jsonl", f"\ufeff{line}\r\n\r\n{line}") == [content] * 2
    assert contents(tmp_path, "b.json", json.dumps([entry, entry], indent=2)) == [content] * 2
    assert contents(tmp_path, "c.JSON", json.dumps({"prompts": [entry]})) == [content]
    assert contents(tmp_path, "d.json", f"{line}\n{line}\n") == [content] * 2


def test_plain_text_has_a_prompt_a_line(tmp_path):
    assert contents(tmp_path, "a.txt", "\ufeffone \r\n\r\n[two] é\u2028b\r\n") == ["one", "[two] é\u2028b"]
    assert contents(tmp_path, "b.txt", '{"prompt": "one"}\n') == ["one"]


def test_json_lists_are_known_under_any_name(tmp_path):
    assert contents(tmp_path, "a.txt", '[\n  "one",\n  "two"\n]\n') == ["one", "two"]
    assert contents(tmp_path, "ids", "[5, 9]\n[7]\n") == [(5, 9), (7,)]
    assert contents(tmp_path, "b.txt", "[3, 1] sorted is\n") == ["[3, 1] sorted is"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", " \n", "holds no prompt"),
        ("a.txt", b"one\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "UTF-16"),
        ("a.xlsx", "prompt\none\n", "save it as text"),
        ("a.csv", "id,query\n1,one\n", "no column is named prompt.*id,query"),
        ("a.json", '[\n"one",\n{"prompt": "two",}\n]', "line 3: not JSON"),
        ("a.json", '[\n{"input": "two"}\n]', "line 2: no \"prompt\".*'input'"),
        ("a.jsonl", '\n\n{"input_ids": [5, -1]}', "line 3: -1 is not a token id"),
        ("a.jsonl", '{"prompt": "hi", "tools": [3]}', "the tool 3 names no function"),
        ("a.jsonl", '{"input_ids": [true]}', "True is not a token id"),
        ("a.jsonl", '{"input_ids": "5 9"}', "is text, not a list"),
        ("a.jsonl", '{"prompt": ""}', "line 1: the prompt is empty"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "half of a surrogate pair"),
        ("a.jsonl", '{"messages": [{"role": "robot", "content": "x"}]}', "the role 'robot'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"image_url": "x"}]}]}', "only text is read"),
        ("a.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message) as caught:
        contents(tmp_path, name, data)
    assert "\n" not in str(caught.value)


def test_a_chat_goes_through_the_template_and_gets_one_bos(tmp_path):
    tokenizer = tokenizer_in(tmp_path)
    assert tokenizer.encode_chat(HI) == tokenizer.encode("user:hi\nassistant:")
    assert tokenizer.encode("a")[0] == 0 and tokenizer.decode(tokenizer.encode("é")) == "é"
    assert tokenizer.eos_tokens == (0,)


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception('no') }}", "refuses"), ("{{ messages.append(1) }}", "unsafe")],
)
def test_a_template_that_cannot_serve_says_which_prompt(tmp_path, template, message):
    with pytest.raises(InputError, match=f"here: .*{message}"):
        Prompt(HI, "here").encode(tokenizer_in(tmp_path, template))


def test_a_file_fills_its_groups_and_built_in_prompts_fill_the_rest(tmp_path):
    tokenizer, path = tokenizer_in(tmp_path), tmp_path / "p.jsonl"
    path.write_text("[5, 9]\n[5, 9]\n[7]\n")
    prompts = text_prompts(tokenizer, path, 8, eos_tokens=(0,))
    assert prompts.short == ((5, 9), (7,))
    assert len(prompts.long) == len(prompts.repetitive) == 4 and all(len(prompt) > 32 for prompt in prompts.long)
    assert min(map(len, prompts.odd)) == 1 and any(0 in prompt[1:-1] for prompt in prompts.odd)
    assert text_prompts(tokenizer, path, 8, seed=1).short == ((7,), (5, 9))


def test_a_prompt_that_the_model_cannot_take_is_left_out(tmp_path):
    tokenizer, path = tokenizer_in(tmp_path), tmp_path / "p.jsonl"
    path.write_text(f"[5]\n{[300] * 100}\n")
    for limit, cause in (({"vocab_size": 257}, "token 300 is outside"), ({"context": 64}, "the prompt has 100 tokens")):
        prompts = text_prompts(tokenizer, path, 8, **limit)
        assert prompts.short == ((5,),) and prompts.left_out.startswith("1 of 2")
        assert f"line 2: {cause}" in prompts.left_out
    path.write_text(f"{[300] * 100}\n")
    with pytest.raises(InputError, match="line 1: the prompt has 100 tokens, and only 56 fit"):
        text_prompts(tokenizer, path, 8, context=64)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '"one"\n{"prompt": "cut\n"two"\n', "line 2: not JSON"),
        ("a.jsonl", '{"prompt":\n"one"\n"two"\n', "line 1: not JSON"),
        ("a.jsonl", '"one"\n{"conversations": [{"from": "gpt", "value": "x"}]}\n"two"', "line 2: the chat has no turn"),
        ("a.json", '[5, {"prompt": "one"}, {"prompt": "two"}]', "line 1: expected text"),
        ("a.json", '["one", "two", ""]', "line 1, column 16: the prompt is empty"),
        ("a.csv", "id,prompt\n1,one\n2,\n3,two\n", "line 3: the prompt is empty"),
        ("a.csv", "id,prompt\n1,one\n2,a, b\n3,two\n", "line 3: the row has 3 cells"),
        ("a.csv", 'id,prompt\n1,one\n2,"open\n3,two\n', "line 3: a quote"),
    ],
)
def test_an_odd_row_is_left_out_and_counted(tmp_path, name, text, cause):
    tokenizer = tokenizer_in(tmp_path)
    (tmp_path / name).write_text(text)
    prompts = text_prompts(tokenizer, tmp_path / name, 8)
    assert list(map(tokenizer.decode, prompts.short)) == ["one", "two"]
    assert prompts.left_out.startswith("1 of 3; 1 cannot be used") and cause in prompts.left_out


def test_json_lines_may_begin_with_several_broken_ones(tmp_path):
    (tmp_path / "a.jsonl").write_text('garbage\n{broken\n"one"\n')
    assert [bool(prompt.problem) for prompt in read_prompts(tmp_path / "a.jsonl")] == [True, True, False]


def test_prompts_that_a_run_does_not_reach_are_counted_too(tmp_path):
    tokenizer, path = tokenizer_in(tmp_path), tmp_path / "p.jsonl"
    path.write_text("".join(f"[5, {number}]\n" for number in range(300)) + "{}")
    left_out = text_prompts(tokenizer, path, 8).left_out
    assert left_out.startswith("297 of 301; 1 cannot be used") and "296 beyond the 4 short" in left_out
    path.write_text("[5]\n[5]\n")
    assert (text_prompts(tokenizer, path, 8).left_out, text_prompts(tokenizer, None, 8).left_out) == ("0 of 2", "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,prompt\n1,"one, two"\n2,"a\n""b"""\n'),
        ("a.CSV", '\ufeffsep=;\r\nMy prompts;\r\n;\r\n Prompt ;id\r\none, two;1\r\n;\r\n"a\r\n""b""";2\r\n'),
        ("a.csv", '```csv\nprompt\n"one, two"\n"a\n""b"""\n```\n'),
        ("a.tsv", 'question\tanswer\none, two\t1\n"a\n""b"""\t2\n'),
        ("a.csv", 'prompt\none, two\n\n"a\n""b"""'),
    ],
)
def test_a_table_has_a_prompt_a_row(tmp_path, name, text):
    assert contents(tmp_path, name, text) == ["one, two", 'a\n"b"']


def test_a_cell_may_be_long_or_hold_json(tmp_path):
    assert contents(tmp_path, "a.csv", f"prompt,system\n{'a' * 200_000},\nhi,be brief") == ["a" * 200_000, BRIEF]
    assert contents(tmp_path, "b.csv", 'input_ids\n"[5, 9]"') == [(5, 9)]


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": [TOOL],
            "messages": [
                *HI.as_json(),
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "c1", "content": "rain"},
            ],
        },
        {
            "tools": json.dumps([TOOL["function"]]),
            "conversations": [
                {"from": "human", "value": "hi"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": "rain"},
            ],
        },
    ],
    ids=["openai", "sharegpt"],
)
@pytest.mark.parametrize("named", [False, True])
def test_tools_and_their_calls_reach_the_template(tmp_path, row, named):
    templates = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": TOOL_TEMPLATE}]
    tokenizer = tokenizer_in(tmp_path, templates if named else TOOL_TEMPLATE)
    (path := tmp_path / "p.jsonl").write_text(json.dumps(row))
    prompts = text_prompts(tokenizer, path, 8)
    assert tokenizer.decode(prompts.long[0]) == f"{json.dumps(TOOL)}\nuser:hi;assistant:weather(Oslo);tool:rain;"
    assert prompts.left_out == "0 of 1"


def test_a_template_that_ignores_tools_is_named(tmp_path):
    (path := tmp_path / "p.jsonl").write_text(json.dumps({"prompt": "hi", "tools": [TOOL]}))
    assert "ignores the tools of 1" in text_prompts(tokenizer_in(tmp_path), path, 8).left_out


def test_a_tokenizer_in_an_older_format(tmp_path):
    pieces = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "hi"]
    (tmp_path / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(pieces)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\nh i\n")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    tokenizer = FolderTokenizer(tmp_path)
    assert (tokenizer.encode("hi"), tokenizer.decode((257, 0)), tokenizer.eos_tokens) == ((257,), "hi", (0,))
    (tmp_path / "vocab.json").write_text("{")
    with pytest.raises(InputError, match="transformers could not make one"):
        FolderTokenizer(tmp_path)


def test_each_command_says_what_it_left_out(project):
    (path := project.root / "p.jsonl").write_text('"one two"\n{"conversations": []}\n')
    said = f"1 of 2; 1 cannot be used (first: {path}, line 2: expected text"
    with serving() as baseline, serving(drafts=4) as candidate:
        flags = f"--prompts={path}", "--engine=llamacpp", f"--candidate={candidate.url}"
        assert project.cli("run", *flags, f"--baseline={baseline.url}", "--report=out", "test_odd_prompts").status == 0
        assert project.report()["environment"]["prompts_left_out"].startswith(said)
        assert said in project.cli("record", *flags).out
    assert said in project.cli("acceptance", flags[0], "--model=dense", "--draft=eagle", "--max-new-tokens=4").out


def test_one_long_prompt_does_not_refuse_the_reference_engines_file(project):
    (project.root / "p.jsonl").write_text(f"[5, 9]\n{[7] * 5000}\n")
    flags = "--prompts=p.jsonl", "--model=dense"
    assert "left out: 1 of 2" in project.cli("acceptance", *flags, "--draft=eagle", "--max-new-tokens=4").out
    project.cli("run", *flags, "--report=out", "test_speculation_matches_plain[workload=short]")
    assert project.report()["environment"]["prompts_left_out"].startswith("1 of 2")
