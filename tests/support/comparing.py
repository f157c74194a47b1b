"""Asks a server for comparisons with one card, as the panel does."""

import json
import urllib.error

import pytest

from support.processes import eventually

OPEN = ("queued", "running")


def start(server):
    return server.request("/distri/compare", {})["comparison"]


def outcome(server):
    """Wait until the comparison has ended and has left ComfyUI's queue, and return it."""
    eventually(lambda: server.status()["comparison"]["state"] not in OPEN, 300)
    eventually(lambda: not any(server.request("/queue").values()))
    return server.status()["comparison"]


def compare(server):
    """Return the result of a comparison that must finish."""
    start(server)
    comparison = outcome(server)
    assert comparison["state"] == "finished", (comparison, server.log()[-3000:])
    return comparison["result"]


def refusal(server, path="/distri/compare", body=None, code=409):
    """Return the message with which the route refuses. The status must give a 409's too."""
    with pytest.raises(urllib.error.HTTPError) as caught:
        server.request(path, {} if body is None else body)
    message = json.loads(caught.value.read())["error"]
    assert caught.value.code == code
    assert code != 409 or server.status()["cannot_compare"] == message
    return message


def order(server, **orders):
    """Tell the node Watched what to do from now on, and return the calls that it has seen."""
    return server.request("/testing/watched", orders)


def wait_for_call(server, place):
    eventually(lambda: any(c["place"] == place for c in server.request("/testing/watched")), 300)
