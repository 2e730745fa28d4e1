"""As much of the Hugging Face Hub as its client needs to list, download and upload, on a port of this machine."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, stalls=False, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[:-1] if stalls else data)
            if stalls:
                self.rfile.read(1)  # This returns once the client has gone.

    def admitted(self):
        if self.headers.get("Authorization") == f"Bearer {self.server.token}":
            return True
        self.answer({"error": "no access"}, 401, X_Error_Code="GatedRepo" if self.command != "POST" else "")
        return False

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        found = re.fullmatch(r"/(?:api/)?(?:models/|datasets/)?([^/]+/[^/]+)/(revision|tree|resolve)/[^/]+/?(.*)", path)
        if not found or found[1] not in self.server.repositories:
            return self.answer({"error": "not found"}, 404, X_Error_Code="RepoNotFound")
        if not self.admitted():
            return None
        files = self.server.repositories[found[1]]
        if found[2] == "revision":
            facts = {"id": found[1], "sha": COMMIT, "private": found[1] in self.server.private}
            return self.answer(facts | {"siblings": [{"rfilename": name} for name in files]})
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if found[2] == "tree":
            return self.answer([{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files])
        name = found[3]
        if name in self.server.withheld:
            return self.answer({"error": "withheld"}, 403)
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.answer(
            files[name], stalls=name in self.server.stalled, ETag=f'"{digests[name]}"', X_Repo_Commit=COMMIT
        )

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = urlsplit(self.path).path
        if path == "/api/validate-yaml":
            return self.answer({"errors": [], "warnings": []})
        if not self.admitted():
            return None
        if path == "/api/repos/create":
            request = json.loads(body)
            repository = f"{request.get('organization') or 'someone'}/{request['name']}"
            address = {"url": f"{self.server.address}/{repository}"}
            if repository in self.server.repositories:
                return self.answer(address | {"error": "it exists"}, 409)
            if request.get("private") or request.get("visibility") == "private":
                self.server.private.add(repository)
            self.server.repositories[repository] = {}
            return self.answer(address)
        repository, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/main", path).groups()
        if action == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [{"path": file["path"], **plain} for file in json.loads(body)["files"]]})
        if self.server.full:
            return self.answer({"error": "no room"}, 403)
        for entry in map(json.loads, body.splitlines()):
            if entry["key"] == "deletedFile":
                del self.server.repositories[repository][entry["value"]["path"]]
            if entry["key"] == "file":
                self.server.repositories[repository][entry["value"]["path"]] = base64.b64decode(
                    entry["value"]["content"]
                )
        return self.answer({"commitUrl": f"{self.server.address}/{repository}/commit/{COMMIT}", "commitOid": COMMIT})


class LocalHub(ThreadingHTTPServer):
    """Serves while it is entered. Every repository needs `token`. It has no Xet: set HF_HUB_DISABLE_XET."""

    token = "hf_local"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories: dict[str, dict[str, bytes]] = {}
        self.downloads: list[str] = []
        self.private: set[str] = set()
        self.withheld: set[str] = set()
        self.stalled: set[str] = set()
        self.full = False

    def publish(self, repository: str, folder: Path):
        files = filter(Path.is_file, folder.rglob("*"))
        self.repositories[repository] = {str(path.relative_to(folder)): path.read_bytes() for path in files}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
