"""An index on loopback, which imitates a real one."""

import base64
import hashlib
import threading
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeIndex(ThreadingHTTPServer):
    """It can fail, and it notes what it is sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.files, self.uploads, self.logins = {}, [], set()
        self.room, self.gives_hashes, self.private = 100, True, False
        self.room_for_projects, self.attested = 100, False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _reply(self, status, body=b"", reason=None):
        self.send_response(status, reason)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _login(self):
        login = base64.b64decode(self.headers.get("Authorization", "")[6:]).decode()
        self.server.logins.add(login)
        return login

    def do_GET(self):
        index, (kind, _, name) = self.server, self.path.strip("/").partition("/")
        if not self._login() and index.private:
            return self._reply(401)
        if kind == "files":
            return self._reply(200, index.files[name])
        if kind != "simple" or not name:
            return self._reply(200 if kind == "simple" else 404)
        links = ""
        for file, content in index.files.items():
            if file.startswith(name.replace("-", "_") + "-"):
                digest = f"#sha256={hashlib.sha256(content).hexdigest()}" * index.gives_hashes
                links += f'<a href="/files/{file}{digest}">{file}</a>'
        return self._reply(200 if links else 404, links.encode())

    def do_POST(self):
        body, login = self.rfile.read(int(self.headers["Content-Length"])), self._login()
        if len(self.server.uploads) >= self.server.room:
            return self._reply(403, reason=f"Refused {login}")
        form = BytesParser().parsebytes(
            f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body
        )
        fields = {p.get_param("name", header="Content-Disposition"): p for p in form.get_payload()}
        name = fields["content"].get_filename()
        projects = {file.split("-")[0] for file in (*self.server.files, name)}
        if len(projects) > self.server.room_for_projects:
            return self._reply(429, reason="Too many new projects created")
        self.server.files[name] = fields["content"].get_payload(decode=True)
        self.server.uploads.append(name)
        self.server.attested = "attestations" in fields
        return self._reply(200)
