"""The comment gate, fed with event payloads, against a stand-in for GitHub's API on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from specparity.harness.core.verdicts import Verdict
from specparity.harness.reports import store
from specparity.harness.reports.records import Case, Report

HEAD, BASE = "a" * 40, "b" * 40
RUNS = f"actions/workflows/pull-request.yml/runs?head_sha={HEAD}&status=completed"


class GitHub(BaseHTTPRequestHandler):
    def do_GET(self):
        answer = self.server.answers.get(self.path.removeprefix("/repos/o/r/"))
        authorized = self.headers["Authorization"] == "Bearer secret"
        self.send_response(401 if not authorized else 404 if answer is None else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_POST(self):
        self.server.posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["body"])
        self.do_GET()

    def log_message(self, *args):
        pass


@pytest.fixture
def github(project, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), GitHub)
    server.posted = []
    server.pull = {
        "state": "open",
        "head": {"sha": HEAD, "repo": {"full_name": "fork/r", "pushed_at": "2026-01-01T10:00:00Z"}},
        "base": {"sha": BASE, "repo": {"full_name": "o/r"}},
    }
    server.answers = {
        "pulls/7": server.pull,
        "issues/7/comments": {},
        "collaborators/writer/permission": {"permission": "write"},
        "collaborators/reader/permission": {"permission": "read"},
    }
    variables = {
        "API_URL": f"http://127.0.0.1:{server.server_port}",
        "SERVER_URL": "https://example.com",
        "REPOSITORY": "o/r",
        "TOKEN": "secret",
        "RUN_ID": "3",
        "EVENT_PATH": "event.json",
        "OUTPUT": "outputs",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    monkeypatch.setenv("no_proxy", "*")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def decide(project, body, *flags, login="writer", **changes):
    comment = {"body": body, "user": {"login": login}, "created_at": "2026-01-01T11:00:00Z"}
    event = {"action": "created", "issue": {"number": 7, "pull_request": {}}, "comment": comment, **changes}
    (project.root / "event.json").write_text(json.dumps(event))
    (project.root / "outputs").write_text("")
    assert project.cli("gate", "decide", "--triggers=", *flags).status == 0
    (line,) = (project.root / "outputs").read_text().splitlines()
    return json.loads(line.removeprefix("decision="))


def test_a_writer_starts_a_run_on_the_head_commit(project, github):
    decision = decide(project, "`/rerun-test` `test_a.py`, test_b.py TestB\r\ndecision=run")
    assert (decision["action"], decision["commit"], decision["base"]) == ("run", HEAD, BASE)
    assert decision["selectors"] == "/rerun-test test_a.py test_b.py TestB"


@pytest.mark.parametrize(
    "changes",
    [
        {"login": "reader"},
        {"login": "stranger"},
        {"action": "edited"},
        {"issue": {"number": 7}},
        {"body": "please\n/rerun-test a"},
        {"body": "> /rerun-test a"},
        {"body": "/rerun-tests a"},
    ],
)
def test_what_is_ignored(project, github, changes):
    assert decide(project, **{"body": "/rerun-test a", **changes})["action"] == "ignore"


def test_the_trigger_and_the_allow_list_are_configurable(project, github):
    flags = ("--triggers=/spec", "--allow=@Reader, other")
    assert decide(project, "/rerun-test a", *flags)["action"] == "ignore"
    assert decide(project, "/spec a", *flags, login="reader")["selectors"] == "/rerun-test a"


def test_a_trigger_that_the_workflow_would_never_pass_on_is_refused(project, github):
    decide(project, "/rerun-test a")
    result = project.cli("gate", "decide", "--triggers=/spec,@bot")
    assert (result.status, result.err) == (2, "specparity: the trigger @bot does not start with /\n")


def test_a_push_after_the_comment_is_not_run(project, github):
    github.pull["head"]["repo"]["pushed_at"] = "2026-01-01T11:00:00Z"
    assert decide(project, "/rerun-test a")["action"] == "refuse"
    assert decide(project, f"/rerun-test a {'c' * 40}")["action"] == "refuse"
    assert decide(project, f"/rerun-test a {HEAD}")["selectors"] == "/rerun-test a"
    github.pull["head"]["repo"]["full_name"] = "o/r"
    assert decide(project, "/rerun-test a")["action"] == "run"
    github.pull["head"]["repo"] = None
    assert decide(project, "/rerun-test a")["action"] == "refuse"


def test_failed_cases_come_from_the_commits_last_run(project, github):
    assert decide(project, "/rerun-failed-ci")["action"] == "refuse"
    github.answers[RUNS] = {"workflow_runs": [{"id": 12}, {"id": 11}]}
    github.answers["actions/runs/12/artifacts"] = {"artifacts": [{"name": "report", "expired": False}]}
    decision = decide(project, "/rerun-failed-ci")
    assert (decision["selectors"], decision["previous_run"]) == ("/rerun-test --failed", "12")


def test_a_run_that_left_no_report_is_passed_over(project, github):
    github.answers[RUNS] = {"workflow_runs": [{"id": 13}, {"id": 12}, {"id": 11}]}
    github.answers["actions/runs/13/artifacts"] = {"artifacts": []}
    github.answers["actions/runs/12/artifacts"] = {"artifacts": [{"name": "report", "expired": True}]}
    assert "left a report" in decide(project, "/rerun-failed-ci")["reason"]
    github.answers["actions/runs/11/artifacts"] = {"artifacts": [{"name": "report", "expired": False}]}
    assert decide(project, "/rerun-failed-ci")["previous_run"] == "11"


def test_an_error_from_github_starts_nothing(project, github, monkeypatch):
    decide(project, "/rerun-test a")
    (project.root / "outputs").write_text("")
    monkeypatch.setenv("GITHUB_TOKEN", "expired")
    result = project.cli("gate", "decide")
    assert (result.status, (project.root / "outputs").read_text()) == (2, "")
    assert "401" in result.err and "expired" not in result.err


@pytest.mark.parametrize(
    ("body", "verdict", "status", "text"),
    [
        ("/rerun-test a", Verdict.PASSED, 0, "1 passed"),
        ("/rerun-test a", Verdict.FAILED, 1, "1 failed"),
        ("/rerun-test a", None, 1, "no report"),
        ("/rerun-test", None, 1, "name a suite"),
    ],
)
def test_one_reply(project, github, body, verdict, status, text):
    decision = json.dumps(decide(project, body))
    if verdict:
        store.write(Report((Case("suites/test_a.py::test_x", verdict),)), project.root / "report")
        (project.root / "report" / "report.md").write_text("@everyone")
    assert project.cli("gate", "reply", f"--decision={decision}").status == status
    (posted,) = github.posted
    assert text in posted and "@everyone" not in posted
