import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from specparity.engine.errors import InputError
from specparity.harness.prompts import Chat, FolderTokenizer, Message, Prompt, read_prompts, text_prompts

HI = Chat((Message("user", "hi"),))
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
        ("a.csv", "prompt\none\n", "save it as text"),
        ("a.jsonl", '"one"\n{"prompt": "two",}\n', "line 2: not JSON"),
        ("a.json", '[\n"one",\n{"input": "two"}\n]', "line 3: no \"prompt\".*'input'"),
        ("a.json", '["one", "two", ""]', "line 1, column 16: the prompt is empty"),
        ("a.jsonl", '"one"\n\n{"input_ids": [5, -1]}', "line 3: -1 is not a token id"),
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


def test_a_prompt_that_the_model_cannot_take_is_refused(tmp_path):
    tokenizer, path = tokenizer_in(tmp_path), tmp_path / "p.jsonl"
    path.write_text(f"[5]\n{[300] * 100}\n")
    with pytest.raises(InputError, match="line 2: token 300 is outside"):
        text_prompts(tokenizer, path, 8, vocab_size=257)
    with pytest.raises(InputError, match="line 2: the prompt has 100 tokens, and only 56 fit"):
        text_prompts(tokenizer, path, 8, context=64)
