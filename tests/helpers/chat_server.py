"""A stand-in for an OpenAI-compatible server, on loopback."""

import json
import math
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def create_completion(text, *token_probabilities):
    """Return a chat completion. Each mapping gives one position's candidate tokens, the chosen one first."""
    choice = {"message": {"role": "assistant", "content": text}, "logprobs": None}
    positions = []
    for probabilities in token_probabilities:
        candidates = [{"token": token, "logprob": math.log(value)} for token, value in probabilities.items()]
        positions.append(candidates[0] | {"top_logprobs": candidates})
    if positions:
        choice["logprobs"] = {"content": positions}
    return {"choices": [choice]}


def reply_by_default(body):
    """Affirm a dog with P(yes) = 0.9 and anything else with 0.2. Describe every image as a dog."""
    if not body.get("logprobs"):
        return 200, create_completion("A dog on a sofa. It is asleep.")
    if "dog" in body["messages"][0]["content"][1]["text"]:
        return 200, create_completion("Yes", {"Yes": 0.9, "No": 0.1})
    return 200, create_completion("No", {"No": 0.8, "Yes": 0.2})


@contextmanager
def run_chat_server(reply=reply_by_default):
    """Serve `reply(body) -> (status, JSON value)`. Yields `source`, for `--judge`, and the `requests` received."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
            status, value = reply(body)
            with suppress(ConnectionError):  # the client may have timed out
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield SimpleNamespace(source=f"http://127.0.0.1:{server.server_port}/v1#tiny", requests=requests)
        finally:
            server.shutdown()
