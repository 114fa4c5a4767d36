"""As much of S3 as one file's read and write take, on loopback. Unlike moto it keeps connections open, as S3 does."""

import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class ObjectServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.parts = {}, {}  # by path, such as /bucket/key
        self.requests = []  # each one's method, path and client's port
        self.before = lambda method, path: None  # may return a status to fail with, or 0 to hang up
        self.altered = lambda content: content  # what becomes of a body on its way
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, request, client_address):
        """A client may go at any time."""


def _unchunked(stream):
    body = b""
    while size := int(stream.readline() or b"0", 16):
        body += stream.read(size + 2)[:-2]
    stream.readline()
    return body


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def _body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = _unchunked(self.rfile)
        return _unchunked(io.BytesIO(body)) if self.headers.get("Content-Encoding") == "aws-chunked" else body

    def _reply(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(content), "ETag": '"tag"', **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def _answer(self):
        server, address, body = self.server, urlsplit(self.path), self._body()
        path, query = unquote(address.path), parse_qs(address.query, keep_blank_values=True)
        server.requests.append((self.command, path, self.client_address[1]))
        if (status := server.before(self.command, path)) is not None:
            self.close_connection = not status
            return status and self._reply(status)
        if "uploads" in query:
            server.parts[path] = b""
            return self._reply(200, b"<Result><UploadId>1</UploadId></Result>")
        if self.command == "PUT":
            (server.parts if "uploadId" in query else server.objects)[path] = body
            return self._reply(200)
        if self.command == "POST":
            server.objects[path] = server.parts[path]
            return self._reply(200, b"<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>")
        if self.command == "DELETE":
            server.objects.pop(path, None)
            return self._reply(204)
        if "list-type" in query:
            return self._reply(200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>")
        if (content := server.objects.get(path)) is None:
            return self._reply(404)
        if self.command == "HEAD":
            return self._reply(200, content)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        part = server.altered(content[first : last + 1])
        return self._reply(206, part, Content_Range=f"bytes {first}-{first + len(part) - 1}/{len(content)}")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer
