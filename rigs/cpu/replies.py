"""Record a live server's replies to a fixed list of calls. The tests play them back to the adapter.

Start the server as the ready configuration does for `test_toggling`, with EAGLE and both adapters.
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx

from specparity.engine.requests import Output, Request
from specparity.harness.clients.calls import Call
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.clients.client import Client, Connection
from specparity.harness.clients.registry import find_client
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.core.features import Feature
from specparity.harness.prompts.tiny import tiny_prompts

SCHEMA = 1
_PRIVATE = ("system_env", "vllm_env", "launch_command")
"""Parts of `/server_info` that describe the machine."""


def connect(engine: str, url: str, log: Path | None = None) -> Client:
    return find_client(engine)(Connection(url=url, model=str(MODELS / "dense"), timeout=600, log=log))


def exercise(client: Client) -> Iterator[tuple[Call, Output]]:
    guard = CheckedClient(client)
    short = Call(Request("short", tiny_prompts().short[0], 8, ignore_eos=True))
    long = Call(Request("long", tiny_prompts().long[0], 3), cache="shared")
    yield short, (free := guard.generate(short))
    calls = [
        long,
        long.asking(id="again"),
        short.asking(id="one", max_new_tokens=1),
        short.asking(id="logprobs", max_new_tokens=4, logprobs=2),
        short.asking(id="stop_token", stop_tokens=free.tokens[2:3], ignore_eos=False),
        short.asking(id="stop_string", stop_strings=(guard.decode(free.tokens[2:3]),)),
        replace(short.asking(id="adapted", max_new_tokens=4), adapter="lora_a"),
    ]
    if Feature.PROMPT_LOGPROBS in guard.info.features:
        calls.append(short.asking(id="prompt_logprobs", max_new_tokens=1, prompt_logprobs=True))
    yield from ((call, guard.generate(call)) for call in calls)
    guard.passes()
    yield short.asking(id="abandoned"), guard.abandon(short, 2)


def question(request: httpx.Request) -> dict[str, Any]:
    """Without its cache key, which is random."""
    body = json.loads(request.read() or "{}")
    return {"path": request.url.path, "body": body | ({"cache_salt": ""} if "cache_salt" in body else {})}


@contextmanager
def _recording(exchanges: list[dict[str, Any]]) -> Iterator[None]:
    send = httpx.HTTPTransport.handle_request

    def recorded(transport: httpx.HTTPTransport, request: httpx.Request) -> httpx.Response:
        response, path = send(transport, request), request.url.path
        text = response.read().decode()
        if path == "/server_info":
            text = json.dumps({key: value for key, value in json.loads(text).items() if key not in _PRIVATE})
        elif path == "/metrics":
            text = "".join(line for line in text.splitlines(keepends=True) if "_total" in line and "bucket" not in line)
        if path != "/openapi.json":  # It is large, and only lists parameters.
            exchanges.append(question(request) | {"status": response.status_code, "reply": text})
        return httpx.Response(response.status_code, text=text)

    with patch.object(httpx.HTTPTransport, "handle_request", recorded):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rigs.cpu.replies", description=__doc__)
    parser.add_argument("engine", choices=("sglang", "vllm"))
    parser.add_argument("url")
    parser.add_argument("file", type=Path, help="such as tests/replies/vllm.json")
    args = parser.parse_args()
    exchanges: list[dict[str, Any]] = []
    with _recording(exchanges):
        list(exercise(connect(args.engine, args.url)))
    lines = ",\n".join(map(json.dumps, exchanges))
    args.file.write_text(f'{{"schema": {SCHEMA}, "exchanges": [\n{lines}\n]}}\n', encoding="utf-8")


if __name__ == "__main__":
    main()
