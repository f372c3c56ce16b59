"""The gateway's WebSocket protocol, which is ten times faster than its command line."""

import json
import uuid
from contextlib import contextmanager

from websockets.sync.client import connect

TIMEOUT = 300


class Connection:
    def __init__(self, socket):
        self._socket = socket
        self._unread_frames = []

    def receive_frame(self, predicate):
        """Return the first frame that satisfies `predicate`, including one that arrived earlier."""
        while (frame := next(filter(predicate, self._unread_frames), None)) is None:
            self._unread_frames.append(json.loads(self._socket.recv(TIMEOUT)))
        self._unread_frames.remove(frame)
        return frame

    def call_method(self, method, params):
        request_id = uuid.uuid4().hex
        self._socket.send(json.dumps({"type": "req", "id": request_id, "method": method, "params": params}))
        response = self.receive_frame(lambda frame: frame.get("id") == request_id)
        assert response["ok"], f"{method}: {response['error']}"
        return response.get("payload")


@contextmanager
def connect_as_operator(port, token):
    with connect(f"ws://127.0.0.1:{port}", proxy=None, max_size=None, open_timeout=TIMEOUT) as socket:
        connection = Connection(socket)
        connection.receive_frame(lambda frame: frame.get("event") == "connect.challenge")
        handshake = {
            "minProtocol": 4,
            "maxProtocol": 4,
            "role": "operator",
            "scopes": ["operator.admin", "operator.read", "operator.write"],
            "client": {"id": "gateway-client", "mode": "backend", "version": "1", "platform": "linux"},
            "auth": {"token": token},
        }
        connection.call_method("connect", handshake)
        yield connection
