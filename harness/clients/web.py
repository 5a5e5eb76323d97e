"""JSON over HTTP and Prometheus counters. Every exchange has a deadline, and no message holds the API key."""

import json
import os
import random
import re
import shlex
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import urlsplit

import httpx

from specparity.engine.errors import InputError, insist
from specparity.harness.clients.calls import Refused, Stalled
from specparity.harness.clients.client import Connection
from specparity.harness.clients.threads import take_gate
from specparity.harness.core.keys import without_keys
from specparity.harness.core.verdicts import EngineError, Unsupported

MAX_REPLY_BYTES = 256 << 20
LOOPBACK = ("localhost", "127.0.0.1", "::1")
_REFUSALS = (400, 404, 405, 413, 422, 501)
"""HTTP statuses that blame the request, and so raise `Refused`. The others blame the server."""
UNAUTHORIZED = (401, 403)
_BUSY = (429, 503)
LOADING_TIMEOUTS = 8
"""A server that has been busy from the first request on is loading its model, and gets this many timeouts."""
_API_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/v1", "/completion")
_RANK = re.compile(r'\b(tp|pp|moe_ep)_rank="\d+"')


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


def authorization(connection: Connection) -> dict[str, str]:
    key = api_key(connection)
    return {"Authorization": f"Bearer {key}"} if key else {}


def key_advice(connection: Connection) -> str:
    return f"set ${connection.key_variable} to the server's API key"


def without_key(text: str, connection: Connection) -> str:
    key, text = api_key(connection), without_keys(text, connection.args)
    return text.replace(key, f"${connection.key_variable}") if key else text


class Web:
    def __init__(self, connection: Connection) -> None:
        self.root = root_url(connection.url, connection.role)
        self._connection = connection
        self._loaded = False
        self._client = httpx.Client(
            headers=authorization(connection),
            timeout=connection.timeout,
            # A connection that the server has since closed would look like a crash.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=urlsplit(self.root).hostname not in LOOPBACK,
        )

    def get(self, path: str) -> Any:
        with self._reply("GET", path, None) as chunks:
            return self._json(b"".join(chunks), path, None)

    def text(self, path: str) -> str:
        with self._reply("GET", path, None) as chunks:
            return b"".join(chunks).decode(errors="replace")

    def tell(self, path: str, body: Mapping[str, Any] | None = None) -> str:
        """An operator's POST, whose answer need not be JSON. A server may keep such calls for an admin key."""
        with self._reply("POST", path, body, upkeep=True) as chunks:
            return b"".join(chunks).decode(errors="replace")

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        with self._reply("POST", path, body) as chunks:
            return self._json(b"".join(chunks), path, body)

    @contextmanager
    def answer(self, path: str, body: Mapping[str, Any]) -> Iterator[Any]:
        """As `post`. If the block trips over the answer's shape, the error shows the answer and its request."""
        reply = self.post(path, body)
        with self.reading(reply, path, body):
            yield reply

    @contextmanager
    def reading(self, reply: Any, path: str, body: Mapping[str, Any]) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = self._brief(f"{type(error).__name__}: {error}")
            shown = f"\n  answer:   {self._brief(json.dumps(reply))}{self._request_line(path, body)}"
            raise EngineError(f"the answer of {self.root}{path} makes no sense: {cause}{shown}") from None

    @contextmanager
    def events(self, path: str, body: Mapping[str, Any]) -> Iterator[Iterator[Any]]:
        """Server-sent events. Leaving the block drops the connection, which is how a client aborts."""
        with self._reply("POST", path, body) as chunks:
            data = (line.removeprefix(b"data:").strip() for line in _lines(chunks) if line.startswith(b"data:"))
            yield (self._json(text, path, body) for text in data if text != b"[DONE]")

    def curl(self, path: str, body: Mapping[str, Any]) -> str:
        """A shell command that sends the same request."""
        variable = self._connection.key_variable
        key = f' -H "Authorization: Bearer ${variable}"' if api_key(self._connection) else ""
        data = shlex.quote(without_keys(json.dumps(body, separators=(",", ":")), self._connection.args))
        return f"curl -s {shlex.quote(self.root + path)}{key} -H 'Content-Type: application/json' -d {data}"

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _reply(
        self, method: str, path: str, body: Mapping[str, Any] | None, upkeep: bool = False
    ) -> Iterator[Iterator[bytes]]:
        timeout, again = self._connection.timeout, self._request_line(path, body)
        try:
            with closing(self._admitted(method, path, body)) as response:
                chunks = self._limited(response, time.monotonic() + timeout)
                if not response.is_success:
                    reason = self._reason(response.status_code, b"".join(chunks))
                    kind = Refused if response.status_code in _REFUSALS else EngineError
                    if upkeep and response.status_code in UNAUTHORIZED:
                        raise Unsupported(f"{path} needs an admin key: start the server with one, and {reason}")
                    raise kind(f"{self.root}{path} answered HTTP {response.status_code}: {reason}{again}")
                yield chunks
        except httpx.TimeoutException as error:
            raise Stalled(f"{self.root}{path} gave no answer within {timeout:g} s (--timeout){again}") from error
        except httpx.ConnectError as error:
            raise EngineError(f"nothing answers at {self.root}: {error}") from error
        except httpx.HTTPError as error:
            raise EngineError(f"{self.root}{path} broke off: {self._brief(str(error))}{again}") from None

    def _admitted(self, method: str, path: str, body: Mapping[str, Any] | None) -> httpx.Response:
        """The first response that does not ask us to come back later."""
        patience = self._connection.timeout * (1 if self._loaded else LOADING_TIMEOUTS)
        deadline, backoff = time.monotonic() + patience, 0.1
        while True:
            response = self._client.send(self._request(method, path, body), stream=True)
            if response.status_code not in _BUSY:
                self._loaded |= method == "POST"  # Some servers list their models while they load.
                return response
            with closing(response):
                reason = self._reason(response.status_code, b"".join(self._limited(response, deadline + patience)))
            pause = max(_retry_after(response), backoff)
            if time.monotonic() + pause > deadline:
                busy = f"{self.root}{path} answered HTTP {response.status_code}: {reason}"
                raise Stalled(
                    f"{busy}, and stays busy beyond {patience:g} s (--timeout){self._request_line(path, body)}"
                )
            # Requests that were turned away together should not come back together.
            time.sleep(pause + random.SystemRandom().uniform(0, backoff))
            backoff = min(2 * backoff, 2.0)

    def _request(self, method: str, path: str, body: Mapping[str, Any] | None) -> httpx.Request:
        request = self._client.build_request(method, self.root + path, json=body)
        if body is None or (gate := take_gate()) is None:
            return request
        return self._client.build_request(
            method, request.url, headers=request.headers, content=_held(request.content, gate)
        )

    def _request_line(self, path: str, body: Mapping[str, Any] | None) -> str:
        return "" if body is None else f"\n  request:  {self.curl(path, body)}"

    def _limited(self, response: httpx.Response, deadline: float) -> Iterator[bytes]:
        size = 0
        for chunk in response.iter_bytes():
            size += len(chunk)
            if size > MAX_REPLY_BYTES:
                raise EngineError(f"{self.root} answered with more than {MAX_REPLY_BYTES >> 20} MiB")
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("the answer never ended")
            yield chunk

    def _reason(self, status: int, reply: bytes) -> str:
        return key_advice(self._connection) if status in UNAUTHORIZED else self._brief(reply.decode(errors="replace"))

    def _json(self, reply: bytes, path: str, body: Mapping[str, Any] | None) -> Any:
        text = reply.decode(errors="replace")
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            again = self._request_line(path, body)
            raise EngineError(f"{self.root}{path} answered with no JSON: {self._brief(text)}{again}") from None

    def _brief(self, text: str) -> str:
        text = without_key(text, self._connection)[:300]
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _held(content: bytes, gate: threading.Barrier) -> Iterator[bytes]:
    yield content[:-1]
    with suppress(threading.BrokenBarrierError):  # One of the others was never sent.
        gate.wait()
    yield content[-1:]


def _retry_after(response: httpx.Response) -> float:
    """The Retry-After header in seconds. It may hold a date."""
    value = response.headers.get("Retry-After", "")
    try:
        return mktime_tz(date) - time.time() if (date := parsedate_tz(value)) else max(0.0, float(value))
    except (ValueError, OverflowError):
        return 0.0


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
    yield rest


def counter_total(page: str, name: str, label: str = "") -> int:
    """The sum of the Prometheus series of this name whose labels hold `label`.

    SGLang counts one event on every rank of a replica, so series that differ only in their rank count once.
    """
    counts: dict[str, float] = {}
    for labels, value in re.findall(rf"^{re.escape(name)}(\{{.*\}})? (\S+)$", page, re.MULTILINE):
        if label in labels:
            replica = _RANK.sub("", labels)
            counts[replica] = max(counts.get(replica, 0), float(value))
    return round(sum(counts.values()))
