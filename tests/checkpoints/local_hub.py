"""A small hub on this machine, for the real `huggingface_hub` to talk to."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class LocalHub(ThreadingHTTPServer):
    """Like a mirror, it answers a missing file with a 404 that does not say what is missing.

    Attributes:
        requests: The path of every request.
        downloads: The name of every file that was sent.
        token: What a request must carry, if anything.
        failure: A status and an error code to answer everything with.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.requests, self.downloads = {}, [], []
        self.token = self.failure = None

    def publish(self, repo, folder, branch="main"):
        """Commit a folder's files, and return the commit."""
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = _sha(b"".join(files.values()))
        self.commits[repo, branch] = self.commits[repo, commit] = commit, files
        return commit


def _sha(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.failure:
            return self.refuse(*hub.failure)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.refuse(401, "RepoNotFound")
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?"
        repo, action, revision, name = re.fullmatch(pattern, path).groups()
        if (repo, revision or "main") not in hub.commits:
            return self.refuse(
                404, "RevisionNotFound" if (repo, "main") in hub.commits else "RepoNotFound"
            )
        commit, files = hub.commits[repo, revision or "main"]
        if action == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(c), "oid": _sha(c)}
                for n, c in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if action != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return self.answer(
                200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
            )
        if name not in files:
            return self.answer(404)
        if self.command == "GET":
            hub.downloads.append(name)
        return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": _sha(files[name])})

    do_HEAD = do_GET

    def refuse(self, status, code):
        self.answer(status, headers={"X-Error-Code": code})

    def answer(self, status, content=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *args):
        pass
