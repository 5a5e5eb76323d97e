"""Tests the client, not the engine. Run `specparity models tiny` in this folder first."""

from my_client import LocalClient

from specparity.harness import ClientTests, Connection


class TestMyClient(ClientTests):
    def make_client(self):
        return LocalClient(Connection(role="baseline", model="tiny/dense"))

    def make_speculating_client(self):
        return LocalClient(Connection(model="tiny/dense", args={"draft": "tiny/draft_model"}))
