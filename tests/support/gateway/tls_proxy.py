"""An HTTPS proxy that answers for one host name from a loopback mock. It connects to nothing."""

import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class TlsProxy:
    """Clients must trust `certificate_path`. `mock` is the `MockServer` that handles the decrypted requests."""

    def __init__(self, host_name, mock, directory):
        self.certificate_path, key_path = directory / "proxy.crt", directory / "proxy.key"
        subject_options = ["-subj", f"/CN={host_name}", "-addext", f"subjectAltName=DNS:{host_name}"]
        output_options = ["-keyout", key_path, "-out", self.certificate_path]
        command = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-days",
            "1",
            *subject_options,
            *output_options,
        ]
        subprocess.run(command, check=True, capture_output=True)
        ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ssl_context.load_cert_chain(self.certificate_path, key_path)

        class Handler(BaseHTTPRequestHandler):
            def do_CONNECT(self):
                is_mocked = self.path == f"{host_name}:443"
                self.send_response(200 if is_mocked else 403)
                self.end_headers()
                if is_mocked:
                    with ssl_context.wrap_socket(self.connection.dup(), server_side=True) as connection:
                        mock.handle_connection(connection, self.client_address)

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()
