"""JSON over HTTP, with a deadline on every exchange and a key that reaches no message."""

import json
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx

from specparity.engine.errors import InputError, insist
from specparity.harness.adapters.calls import Refused, Stalled
from specparity.harness.adapters.client import Connection
from specparity.harness.verdicts import EngineError

MAX_REPLY_BYTES = 256 << 20
LOOPBACK = ("localhost", "127.0.0.1", "::1")
_REFUSALS = (400, 404, 405, 413, 422, 501)
"""Statuses that speak of the request. The others speak of the server."""
_API_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/v1", "/completion")


def root_url(url: str | None, role: str) -> str:
    """The server's root, from any of the addresses that people copy."""
    if url is None:
        raise InputError(f"this engine needs --{role} URL")
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and httpx.URL(parts.geturl())
    except (ValueError, httpx.InvalidURL):
        valid = False
    # The address is not repeated, as it may hold a key.
    insist(valid, f"the {role}'s address is not a URL such as http://127.0.0.1:8080")
    insist("@" not in parts.netloc and not parts.query, f"the {role}'s URL holds credentials; set SPECPARITY_API_KEY")
    path = parts.path.rstrip("/")
    path = next((path.removesuffix(ending) for ending in _API_PATHS if path.endswith(ending)), path)
    return f"{parts.scheme}://{parts.netloc}{path}"


def api_key(connection: Connection) -> str:
    key = os.environ.get(connection.key_variable or "", "").strip()
    insist(key.isascii() and key.isprintable(), f"${connection.key_variable} holds characters that no API key has")
    return key


def without_key(text: str, connection: Connection) -> str:
    key = api_key(connection)
    return text.replace(key, f"${connection.key_variable}") if key else text


class Web:
    def __init__(self, connection: Connection) -> None:
        self.root = root_url(connection.url, connection.role)
        self._connection = connection
        key = api_key(connection)
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=connection.timeout,
            # A connection that the server has since closed would look like a crash.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=urlsplit(self.root).hostname not in LOOPBACK,
        )

    def get(self, path: str) -> Any:
        with self._reply("GET", path, None) as chunks:
            return self._json(b"".join(chunks), path)

    def text(self, path: str) -> str:
        with self._reply("GET", path, None) as chunks:
            return b"".join(chunks).decode(errors="replace")

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        with self._reply("POST", path, body) as chunks:
            return self._json(b"".join(chunks), path)

    @contextmanager
    def events(self, path: str, body: Mapping[str, Any]) -> Iterator[Iterator[Any]]:
        """Server-sent events. Leaving the block drops the connection, which is how a client aborts."""
        with self._reply("POST", path, body) as chunks:
            data = (line.removeprefix(b"data:").strip() for line in _lines(chunks) if line.startswith(b"data:"))
            yield (self._json(text, path) for text in data if text != b"[DONE]")

    def curl(self, path: str, body: Mapping[str, Any]) -> str:
        """A shell command that sends the same request."""
        variable = self._connection.key_variable
        key = f' -H "Authorization: Bearer ${variable}"' if api_key(self._connection) else ""
        data = shlex.quote(json.dumps(body, separators=(",", ":")))
        return f"curl -s {shlex.quote(self.root + path)}{key} -H 'Content-Type: application/json' -d {data}"

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _reply(self, method: str, path: str, body: Mapping[str, Any] | None) -> Iterator[Iterator[bytes]]:
        timeout = self._connection.timeout
        again = "" if body is None else f"\n  request:  {self.curl(path, body)}"
        try:
            with self._client.stream(method, self.root + path, json=body) as response:
                chunks = self._limited(response, time.monotonic() + timeout)
                if not response.is_success:
                    reason = self._reason(response.status_code, b"".join(chunks))
                    kind = Refused if response.status_code in _REFUSALS else EngineError
                    raise kind(f"{self.root}{path} answered HTTP {response.status_code}: {reason}{again}")
                yield chunks
        except httpx.TimeoutException as error:
            raise Stalled(f"{self.root}{path} gave no answer within {timeout:g} s (--timeout){again}") from error
        except httpx.ConnectError as error:
            raise EngineError(f"nothing answers at {self.root}: {error}") from error
        except httpx.HTTPError as error:
            raise EngineError(f"{self.root}{path} broke off: {self._brief(str(error))}{again}") from None

    def _limited(self, response: httpx.Response, deadline: float) -> Iterator[bytes]:
        size = 0
        for chunk in response.iter_bytes():
            size += len(chunk)
            if size > MAX_REPLY_BYTES:
                raise EngineError(f"{self.root} answered with more than {MAX_REPLY_BYTES >> 20} MiB")
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("the answer never ended")
            yield chunk

    def _reason(self, status: int, body: bytes) -> str:
        if status in (401, 403):
            return f"set ${self._connection.key_variable} to the server's API key"
        return self._brief(body.decode(errors="replace"))

    def _json(self, body: bytes, path: str) -> Any:
        text = body.decode(errors="replace")
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise EngineError(f"{self.root}{path} answered with no JSON: {self._brief(text)}") from None

    def _brief(self, text: str) -> str:
        text = without_key(text, self._connection)[:300]
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
    yield rest
