"""A mock judge on loopback that returns scripted replies."""

import json

from aiohttp import web

from tests.support.servers import build_completion

POLITE_ASSERTION = {"type": "llm_judge", "name": "polite", "criteria": "The reply is polite."}
USEFUL_ASSERTION = {"type": "rubric_judge", "name": "useful", "rubric": "The reply is useful."}


class ScriptedJudge:
    """Serves `replies` in order, repeating the last.

    Each is text, JSON, an HTTP status or a function that returns a response.
    """

    def __init__(self, http_server, *replies):
        self.replies, self.requests = replies, []
        prices = {"input": 1_000_000, "output": 2_000_000}
        provider = {
            "kind": "openai",
            "base_url": http_server(self.handle_request),
            "prices": prices,
        }
        self.plan = {"providers": {"local": provider}, "judge": "local/judge"}

    async def handle_request(self, request):
        self.requests.append(await request.json())
        reply = self.replies[min(len(self.requests), len(self.replies)) - 1]
        if isinstance(reply, int):
            return web.json_response({"error": {"message": "provider-words"}}, status=reply)
        if callable(reply):
            return reply()
        return build_completion(reply if isinstance(reply, str) else json.dumps(reply))

    def list_requested_names(self):
        """Return the names that each request's schema required."""
        return [self.get_schema(index)["required"] for index in range(len(self.requests))]

    def get_schema(self, index=0):
        return self.requests[index]["response_format"]["json_schema"]["schema"]

    def get_instructions(self, index=0):
        return self.requests[index]["messages"][0]["content"]

    def get_data(self, index=0):
        return self.requests[index]["messages"][1]["content"]


class InMemoryCallCache:
    def __init__(self):
        self.values, self.reused = {}, False

    async def get(self, digest):
        if digest in self.values:
            return json.loads(self.values[digest]) | ({"reused": True} if self.reused else {})
        return None

    async def put(self, digest, value):
        assert digest not in self.values
        self.values[digest] = json.dumps(value)


def build_rating_reply(rating, reason="Because.", quote=""):
    return {"reason": reason, "quote": quote, "rating": rating}


def build_score_reply(score, reason="Because.", quote=""):
    return {"reason": reason, "quote": quote, "score": score}


def get_error_status(result):
    """Return the status and error type of `result`, which must have no score."""
    assert (result["score"], result["passed"]) == (None, False)
    return result["evaluator"]["status"], result["evaluator"]["error"]["type"]
