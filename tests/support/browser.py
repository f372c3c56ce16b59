"""Headless Chromium, driven over a pipe."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

CHROMIUM_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--hide-scrollbars"),
    *("--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-features=IsolateSandboxedIframes",  # so that one session reaches a sandboxed frame
)


class Browser:
    def __enter__(self):
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        flags = [*FLAGS, f"--user-data-dir={self._profile.name}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads commands from file descriptor 3 and writes responses to 4.
        argv = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM_PATH, *flags]
        self._process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._ids, self._session, self._buffer, self.events = count(1), {}, b"", []
        browser_target = self.call_method("Target.createTarget", url="about:blank")
        self._session = self.call_method("Target.attachToTarget", **browser_target, flatten=True)
        for domain in ("Page", "Log", "Network"):
            self.call_method(f"{domain}.enable")
        return self

    def __exit__(self, *_error):
        with self._process, self._profile:
            self._process.terminate()
            self._process.wait()

    def open_page(self, path, width=1100, height=800, scheme="light"):
        device_metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.call_method("Emulation.setDeviceMetricsOverride", **device_metrics)
        self.call_method("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call_method("Page.navigate", url=path if str(path).startswith("http:") else Path(path).as_uri())
        while not self.list_events("Page.loadEventFired"):
            self._receive_message()

    def list_events(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate_script(self, expression, **options):
        response = self.call_method(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True, **options
        )
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def evaluate_in_frame(self, url_part, expression):
        """Return "" while no child frame's URL contains `url_part`."""
        for child in self.call_method("Page.getFrameTree")["frameTree"].get("childFrames", []):
            if url_part in child["frame"]["url"]:
                with suppress(AssertionError):  # the frame can navigate between these calls
                    world = self.call_method("Page.createIsolatedWorld", frameId=child["frame"]["id"])
                    return self.evaluate_script(expression, contextId=world["executionContextId"]) or ""
        return ""

    def call_method(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (response := self._receive_message()).get("id") != request["id"]:
            pass
        assert "error" not in response, response
        return response["result"]

    def _receive_message(self):
        while b"\0" not in self._buffer:
            chunk = self._process.stdout.read(2**16)
            assert chunk, "Unexpected EOF on Chromium's debugging pipe"
            self._buffer += chunk
        message, _, self._buffer = self._buffer.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]
