"""What llama.cpp's scripts share: a small server that computes in float32, and greedy requests."""

from contextlib import AbstractContextManager
from typing import Any

from findings.common import Server, serve

_SMALL = "--offline --no-webui -t 1 --poll 0 -ctk f32 -ctv f32 -fa off -c 1024 -np 1"
GREEDY = {"temperature": 0, "n_predict": 32, "ignore_eos": True, "return_tokens": True, "cache_prompt": False}
MTP = "--spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0"
PROMPT = list(range(10, 40))
PROMPTS = [list(range(10 + 9 * n, 15 + 10 * n)) for n in range(4)]
"""Sent as one request, these start together, each in a slot of its own."""


def llama(model: str, *flags: str) -> AbstractContextManager[Server]:
    return serve(f"llama-server -m {model}.gguf {_SMALL} {' '.join(flags)}", GGML_NO_BACKTRACE="1")


def drafter(model: str, most: int = 4) -> str:
    return f"-md {model}.gguf --spec-type draft-simple --spec-draft-n-max {most} --spec-draft-p-min 0"


def ngram(kind: str) -> str:
    """Keys of two tokens, and drafts of four."""
    return f"--spec-type ngram-{kind} --spec-ngram-{kind}-size-n 2 --spec-ngram-{kind}-size-m 4"


def complete(server: Server, prompt: object = PROMPT, **fields: Any) -> Any:
    return server.post("/completion", prompt=prompt, **GREEDY | fields)


def tokens(server: Server, prompt: object = PROMPT, **fields: Any) -> object:
    """The tokens of the answer or answers, or else the error with what the log says of it."""
    try:
        reply = complete(server, prompt, **fields)
    except OSError as error:
        return f"{error}; {server.logged(' E ') or server.logged('.cpp:')}"
    return [each["tokens"] for each in reply] if isinstance(reply, list) else reply["tokens"]


def without_and_with(speculation: str, model: str, flags: str = "", **fields: Any) -> tuple[object, object]:
    with llama(model, flags) as plain, llama(model, flags, speculation) as speculating:
        return tokens(plain, **fields), tokens(speculating, **fields)


def counts(reply: Any) -> dict[str, int]:
    return {name: reply["timings"].get(name, 0) for name in ("draft_n", "draft_n_accepted")}


def dictated(server: Server, prompt: object, text: str) -> dict[str, int]:
    """The drafts' counts when a grammar dictates the answer. Each digit and capital letter is one token."""
    return counts(complete(server, prompt, grammar=f'root ::= "{text}"', n_predict=len(text)))
