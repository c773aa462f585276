"""A client that reads the page's HTML and activates its controls, without a browser."""

import json
import re
import time
import uuid
from html import unescape
from html.parser import HTMLParser

import httpx2 as httpx

from foolscope.ui.endpoints import SESSION_HEADER
from foolscope.ui.session_manager import PageRequest
from foolscope.ui.uploads import create_download

TIMEOUT_SECONDS = 300


class ControlParser(HTMLParser):
    """Collects the action of every enabled control in `found`, and the text and range inputs' `values`."""

    def __init__(self, html):
        super().__init__()
        self.found = []
        self.values = {}
        self._disabled_fieldsets = []
        self._select_action = None
        self.feed(html)

    def handle_starttag(self, tag, attribute_pairs):
        attributes = dict(attribute_pairs)
        enabled = "disabled" not in attributes and not any(self._disabled_fieldsets)
        action = {
            "do": attributes.get("data-do"),
            "name": attributes.get("name", ""),
            "value": attributes.get("value") or "",
        }
        if tag == "fieldset":
            self._disabled_fieldsets.append("disabled" in attributes)
        elif tag == "select":
            self._select_action = action if enabled and action["do"] else None
        elif tag == "option" and self._select_action and enabled:
            self.found.append(self._select_action | {"value": action["value"]})
        elif attributes.get("type") in ("text", "range"):
            self.values.setdefault(action["name"], []).append(action["value"])
        elif action["do"] and enabled and attributes.get("type") != "file":
            self.found.append(action)

    def handle_endtag(self, tag):
        if tag == "fieldset":
            self._disabled_fieldsets.pop()
        elif tag == "select":
            self._select_action = None


class UIClient:
    """What the page's script does. Subclasses supply the transport."""

    def __init__(self):
        self.identity = {}
        self.reload()

    @property
    def token(self):
        return self.identity["token"]

    def reload(self):
        self.panels = {}
        self.checksums = {}
        self.poll()

    def poll(self, action=None):
        update = self.request_update(self.identity | {"checksums": self.checksums, "action": action})
        self.identity = {"token": update["token"], "has_work": update["has_work"]}
        self.panels |= update["panels"]
        self.checksums = update["checksums"]
        self.state = update["state"]
        if update["job_endpoint"]:
            self.start_job(update["job_endpoint"])
            self.poll()
        return update

    def do(self, do, name="", value="", **fields):
        """Send an action and return the update. An export's update also has the "file", as bytes."""
        action = {"id": uuid.uuid4().hex, "tab": self.state["tab"], "view": self.state["view"]}
        action |= {"do": do, "name": name, "value": str(value)} | fields
        update = self.poll(action)
        if do != "export" or update["refused"]:
            return update
        content = self.download_export(action["id"])
        return self.poll() | ({"refused": True} if content is None else {"file": content})

    def set(self, **controls):
        for name, value in controls.items():
            assert not self.do("set", name, value)["refused"], self.text("notice")
        return self

    def wait_until(self, condition, timeout=TIMEOUT_SECONDS):
        deadline = time.monotonic() + timeout
        while self.poll() and not condition():
            assert time.monotonic() < deadline, self.text()
            self.idle()
        return self

    def wait_until_idle(self):
        return self.wait_until(lambda: not self.state["busy"])

    def run(self, **controls):
        assert not self.set(**controls).do("start")["refused"], self.text("notice")
        return self.wait_until_idle()

    def export(self, name, suffix=""):
        update = self.do("export", name, suffix)
        assert "file" in update, self.text("notice")
        return update["file"]

    def text(self, *panels):
        html = " ".join(self.panels[name] for name in panels or self.panels)
        return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split())

    @property
    def controls(self):
        return ControlParser("".join(self.panels.values()))


class InProcessClient(UIClient):
    """Calls a `SessionManager` whose workers are not started. They advance only while the client waits."""

    def __init__(self, manager):
        self.manager = manager
        super().__init__()

    @property
    def session(self):
        return self.manager.get_session(self.token)

    def request_update(self, request):
        return self.manager.update_page(PageRequest.model_validate(request)).model_dump()

    def start_job(self, endpoint):
        self.manager.jobs.enqueue(self.session)

    def download_export(self, action_id):
        export = self.manager.create_export(self.token, action_id)
        return export and export[1]

    def upload(self, content):
        return create_download("upload", content).path

    def idle(self):
        self.manager.run_pending_work()


class HTTPClient(UIClient):
    """Calls a running server's endpoints as the page does. `headers` go with every request."""

    def __init__(self, url, headers=None, poll_interval=0.05):
        # An overloaded server may close a kept-alive connection as it is reused. Browsers retry then; httpx does not.
        headers = {"Connection": "close"} | (headers or {})
        self.http = httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False, headers=headers)
        self.poll_interval = poll_interval
        dependencies = self.http.get("config").json()["dependencies"]
        self.input_counts = {f"/{each['api_name']}": len(each["inputs"]) for each in dependencies}
        super().__init__()

    def call_directly(self, endpoint, *inputs):
        response = self.http.post(f"gradio_api/run{endpoint}", json={"data": inputs})
        assert response.status_code == 200, response.text
        return response.json()["data"][0]

    def stream_outputs(self, endpoint, *inputs, headers=None):
        """Call an endpoint through the queue, and yield each event's name and data."""
        response = self.http.post(f"gradio_api/call{endpoint}", json={"data": inputs}, headers=headers)
        event_id = response.raise_for_status().json()["event_id"]
        with self.http.stream("GET", f"gradio_api/call{endpoint}/{event_id}") as stream:
            for line in stream.iter_lines():
                field, _, value = line.partition(": ")
                if field == "event":
                    event = value
                elif field == "data" and event != "heartbeat":
                    yield event, json.loads(value)

    def call_through_queue(self, endpoint, *inputs, headers=None):
        *_, (event, outputs) = self.stream_outputs(endpoint, *inputs, headers=headers)
        assert event == "complete", outputs
        return outputs

    def request_update(self, request):
        return self.call_directly("/update_page", request)

    def start_job(self, endpoint):
        self.call_through_queue(endpoint, *[None] * self.input_counts[endpoint], headers={SESSION_HEADER: self.token})

    def download_export(self, action_id):
        (file,) = self.call_through_queue("/export_file", self.token, action_id)
        return file and self.http.get(file["url"]).raise_for_status().content

    def upload(self, content):
        return self.http.post("gradio_api/upload", files={"files": (uuid.uuid4().hex, content)}).json()[0]

    def idle(self):
        time.sleep(self.poll_interval)


def connect_in_process(manager):
    return InProcessClient(manager)


def connect_over_http(url, **options):
    return HTTPClient(url, **options)
