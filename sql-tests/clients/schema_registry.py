"""A stand-in for Confluent's schema registry, on loopback, with TLS and a login."""

import base64
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOGIN = "reader:hush"
SCHEMAS = []


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body):
        if self.headers["Authorization"] != "Basic " + base64.b64encode(LOGIN.encode()).decode():
            status, body = 401, {"error_code": 401, "message": "Unauthorized"}
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        path = self.path.split("?")[0]
        number = path.removeprefix("/schemas/ids/")
        if number.isdigit() and 1 <= int(number) <= len(SCHEMAS):
            self.answer(200, {"schema": SCHEMAS[int(number) - 1]})
        else:
            self.answer(404, {"error_code": 40403, "message": "Schema not found"})

    def do_POST(self):
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["schema"]
        if schema not in SCHEMAS:
            SCHEMAS.append(schema)
        self.answer(200, {"id": SCHEMAS.index(schema) + 1, "schema": schema})

    def log_message(self, *_):
        pass


def start(certificates):
    """Serves with the certificate in a directory, and gives its URL."""
    server, tls = ThreadingHTTPServer(("127.0.0.1", 0), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(f"{certificates}/certificate.pem", f"{certificates}/key.pem")
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"https://127.0.0.1:{server.server_port}"
