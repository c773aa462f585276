"""An HTTPS reverse proxy on loopback that serves a server under a path prefix, as nginx would."""

import datetime
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def create_tls_context(directory):
    """Return a server context with a new self-signed certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=localhost")
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(days=1))
    pem = serialization.Encoding.PEM
    path = directory / "proxy.pem"
    path.write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


class ProxyHandler(socketserver.BaseRequestHandler):
    """Forwards one request for each connection, without the prefix."""

    def handle(self):
        with suppress(OSError), self.server.tls_context.wrap_socket(self.request, server_side=True) as connection:
            self.forward_request(connection)

    def forward_request(self, connection):
        reader = connection.makefile("rb")
        request_line = reader.readline().decode()
        if not request_line:
            return
        method, path, _ = request_line.split()
        headers = {}
        while line := reader.readline().decode().strip():
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        body = reader.read(int(headers.get("content-length", 0)))
        if not path.startswith(f"{self.server.prefix}/"):
            self.server.unprefixed_paths.append(path)
            connection.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
            return
        headers |= {"connection": "close", "x-forwarded-host": headers["host"], "x-forwarded-proto": "https"}
        lines = [f"{method} {path.removeprefix(self.server.prefix)} HTTP/1.1", *map(": ".join, headers.items())]
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            upstream.sendall("\r\n".join([*lines, "", ""]).encode() + body)
            while chunk := upstream.recv(65536):
                connection.sendall(chunk)


@contextmanager
def run_https_proxy(upstream_port, prefix, directory):
    """Yield the proxy. Its `url` is the app's public URL, and `unprefixed_paths` lists the requests that missed it."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        proxy.daemon_threads = True
        proxy.tls_context = create_tls_context(directory)
        proxy.upstream_port = upstream_port
        proxy.prefix = prefix
        proxy.unprefixed_paths = []
        proxy.url = f"https://127.0.0.1:{proxy.server_address[1]}{prefix}/"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
