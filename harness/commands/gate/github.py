"""The few calls to GitHub's REST API that the gate makes."""

import json
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from typing import Any

from specparity.engine.errors import InputError

TIMEOUT = 30.0


@dataclass(frozen=True)
class Repository:
    api: str
    name: str
    """`owner/name`."""
    token: str = field(repr=False)

    def call(self, path: str, body: object = None) -> Any:
        """A POST if there is a body. None where GitHub answers a GET with 404."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Accept": "application/vnd.github+json", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.api}/repos/{self.name}/{path}", data, headers)
        request.add_unredirected_header("Authorization", f"Bearer {self.token}")
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
                return json.load(response)
        except (OSError, ValueError) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code == 404 and body is None:
                return None
            raise InputError(f"GitHub's API, {path}: {error}") from error
