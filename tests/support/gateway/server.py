"""The loopback HTTP server that every mock extends."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockServer:
    """Subclasses define `handle_request(path, body) -> (status, content type, text)`."""

    def __init__(self):
        handle_request = self.handle_request

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, content_type, text = handle_request(self.path, body.decode())
                with contextlib.suppress(ConnectionError):  # the gateway drops connections when it stops
                    self.send_response(status)
                    self.send_header("Content-Type", content_type)
                    self.end_headers()
                    self.wfile.write(text.encode())

            def do_GET(self):
                self.do_POST()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, daemon=True).start()

    def handle_connection(self, connection, address):
        """Serve one request from a socket that a proxy accepted."""
        self._http.finish_request(connection, address)

    def close(self):
        self._http.shutdown()
        self._http.server_close()
