"""A Hugging Face Hub on loopback, for the unmodified clients: private repos, commits, tags, LFS and injected faults.

The `hub` fixture points this process and its children at a new server, with an empty cache, logged in as `alice`.
"""

import base64
import functools
import hashlib
import importlib.metadata
import json
import math
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml
from langcodes.data_dicts import LANGUAGE_ALPHA3

# token: (user, whether it may write)
TOKENS = {"hf_alice_write": ("alice", True), "hf_alice_read": ("alice", False), "hf_bob_write": ("bob", True)}
REPO = r"(?P<name>[^/]+/[^/]+?)"
API = rf"/api/(?P<kind>model|dataset)s/{REPO}"
SITE = rf"/(?:(?P<kind>dataset)s/)?{REPO}"
ROUTES = [
    ("POST", "/api/repos/create", "create"),
    ("POST", "/api/validate-yaml", "validate_card"),
    ("POST", rf"{API}/preupload/(?P<revision>[^/]+)", "preupload"),
    ("POST", rf"{API}/commit/main", "commit"),
    ("POST", rf"{API}/paths-info/(?P<revision>[^/]+)", "paths_info"),
    ("PUT", rf"{API}/settings", "settings"),
    ("GET", rf"{API}/tree/(?P<revision>[^/]+)(?:/(?P<path>.+))?", "tree"),
    ("GET", rf"{API}/commits/(?P<revision>[^/]+)", "history"),
    ("GET", rf"{API}(?:/revision/(?P<revision>[^/]+))?", "info"),
    ("POST", rf"{SITE}\.git/info/lfs/objects/batch", "lfs_batch"),
    ("PUT", r"/lfs/(?P<oid>\w+)", "lfs_store"),
    ("GET|HEAD", rf"{SITE}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "resolve"),
]


class Refusal(Exception):
    def __init__(self, status, message, code=None, headers=None):
        own = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self.reply = status, {"error": message}, own | (headers or {})


@dataclass
class Repo:
    private: bool
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    refs: dict[str, str] = field(default_factory=dict)

    @property
    def files(self):
        return self.commits[self.refs["main"]]

    def commit(self, files):
        content = [self.refs.get("main"), [(name, blob_id(data)) for name, data in files.items()]]
        self.refs["main"] = sha = hashlib.sha1(json.dumps(content).encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def resolve(self, revision):
        sha = self.refs.get(revision or "main", revision)
        if sha not in self.commits:
            raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return sha


@dataclass
class Fault:
    request: str
    # A status, "drop" (hang up unheard), "lose" (act, then hang up) or "cut" (hang up half way through the answer).
    kind: int | str
    times: float
    message: str
    headers: dict[str, str]

    @property
    def reply(self):
        # These come from the gateway in front of the Hub, which knows no JSON.
        if self.kind in (200, 502, 504):
            return self.kind, b"<html><h1>Gateway</h1></html>", {"Content-Type": "text/html", **self.headers}
        return Refusal(self.kind, self.message, headers=self.headers).reply


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def in_lfs(name):
    return name.endswith((".safetensors", ".parquet"))


def content_id(name, data):
    return hashlib.sha256(data).hexdigest() if in_lfs(name) else blob_id(data)


def entries(files):
    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    yield from ({"type": "directory", "path": name, "oid": blob_id(name.encode())} for name in sorted(folders))
    for name, data in files.items():
        lfs = {"lfs": {"oid": content_id(name, data), "size": len(data), "pointerSize": 130}} if in_lfs(name) else {}
        yield {"type": "file", "path": name, "size": len(data), "oid": blob_id(data), **lfs}


@functools.cache
def language_codes():
    """The list that `datasets` ships has only the shorter of a language's two codes."""
    listed = importlib.metadata.distribution("datasets").locate_file("datasets/utils/resources/languages.json")
    codes = set(json.loads(listed.read_bytes()))
    return {"multilingual", *codes, *(LANGUAGE_ALPHA3[code] for code in codes if code in LANGUAGE_ALPHA3)}


def card_errors(card):
    # This plugin is loaded before conftest.py has given the Hub's client its settings.
    from polarkit.reports.cards import HUB_LICENCES

    header = re.match(r"\s*---\r?\n(.*?)\r?\n---", card, re.DOTALL)
    try:
        fields = (header and yaml.safe_load(header[1])) or {}
    except yaml.YAMLError:
        return ["Invalid YAML in README.md"]
    rules = {
        "language": (language_codes().__contains__, "It must be an ISO 639-1, 639-2 or 639-3 code"),
        "license": ({*HUB_LICENCES, "other"}.__contains__, "It must be one of the Hub's licences"),
        "base_model": (is_repo_id, "Use a model id"),
        "datasets": (is_repo_id, "Use a dataset id"),
        "model-index": (has_scores, "Each metric needs a type and a number"),
    }
    return [
        f'"{key}" with value "{value}" is not valid. {remedy}.'
        for key, (holds, remedy) in rules.items()
        if key in fields
        for value in (fields[key] if isinstance(fields[key], list) else [fields[key]])
        if not holds(value)
    ]


def is_repo_id(value):
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(value), re.ASCII)


def has_scores(model):
    metrics = [metric for result in model["results"] for metric in result["metrics"]]
    return all(metric.get("type") and math.isfinite(metric.get("value", math.nan)) for metric in metrics)


class Handler(BaseHTTPRequestHandler):
    routes = ROUTES

    def answer(self):
        hub, url = self.server, urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {url.path}"
        with hub.lock:
            hub.requests.append(request)
            fault = hub.next_fault(request)
            kind = fault and fault.kind
            if kind == "drop":
                return
            reply = fault.reply if isinstance(kind, int) else self.route(url.path)
        if kind == "lose":
            return
        status, content, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json", **headers}
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "RateLimit": '"api";r=499;t=280', **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if kind == "cut" else content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *_):
        """The server keeps `requests` instead."""

    def route(self, path):
        try:
            for methods, pattern, action in self.routes:
                if self.command in methods and (found := re.fullmatch(pattern, path)):
                    return getattr(self, action)(**{key: v and unquote(v) for key, v in found.groupdict().items()})
            raise Refusal(404, f"No route for {self.command} {path}")
        except Refusal as refusal:
            return refusal.reply

    def caller(self):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token and token not in TOKENS:
            raise Refusal(401, "Invalid credentials in Authorization header")
        return TOKENS.get(token, (None, False))

    def check_writer(self, name):
        user, may_write = self.caller()
        if user is None:
            raise Refusal(401, "Invalid username or password.")
        if not may_write or not name.startswith(f"{user}/"):
            raise Refusal(403, "You don't have the rights to write under this namespace")

    def open(self, kind, name, write=False):
        user, _ = self.caller()
        repo = self.server.repos.get((kind or "model", name))
        if repo is None or (repo.private and not name.startswith(f"{user}/")):
            raise Refusal(404 if user else 401, "Repository not found", "RepoNotFound")
        if write:
            self.check_writer(name)
        return repo

    def create(self):
        asked = json.loads(self.body)
        kind, name = asked.get("type", "model"), f"{asked['organization']}/{asked['name']}"
        self.check_writer(name)
        reply = {"url": f"{self.server.url}/{'datasets/' * (kind == 'dataset')}{name}"}
        if (kind, name) in self.server.repos:
            return 409, reply, {}
        self.server.add(name, {}, kind, private=asked.get("private", asked.get("visibility") == "private"))
        return reply

    def validate_card(self):
        errors = [{"message": message} for message in card_errors(json.loads(self.body)["content"])]
        return (400 if errors else 200), {"errors": errors, "warnings": []}, {}

    def preupload(self, kind, name, revision):
        repo = self.open(kind, name, write=True)
        held = repo.commits[repo.resolve(revision)]
        return {
            "files": [
                {"path": path, "uploadMode": "lfs" if in_lfs(path) else "regular", "shouldIgnore": False}
                | ({"oid": content_id(path, held[path])} if path in held else {})
                for path in (file["path"] for file in json.loads(self.body)["files"])
            ]
        }

    def lfs_batch(self, kind, name):
        self.open(kind, name, write=True)
        objects = json.loads(self.body)["objects"]
        for wanted in objects:
            if wanted["oid"] not in self.server.lfs:
                wanted["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{wanted['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def lfs_store(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "The content does not match its hash")
        self.server.lfs[oid] = self.body
        return {}

    def commit(self, kind, name):
        repo = self.open(kind, name, write=True)
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit", repo.refs["main"]) != repo.refs["main"]:
                raise Refusal(412, "A commit has happened since. Please refresh and try again.")
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
                if value["path"] == "README.md" and (errors := card_errors(files["README.md"].decode())):
                    raise Refusal(400, errors[0])
            elif key == "lfsFile":
                if value["oid"] not in self.server.lfs:
                    raise Refusal(400, "An LFS pointer points to a file that does not exist")
                files[value["path"]] = self.server.lfs[value["oid"]]
            elif key == "deletedFile" and files.pop(value["path"], None) is None:
                raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        sha = repo.commit(files)
        return {
            "commitOid": sha,
            "commitUrl": f"{self.server.url}/{'datasets/' * (kind == 'dataset')}{name}/commit/{sha}",
        }

    def settings(self, kind, name):
        asked = json.loads(self.body)
        self.open(kind, name, write=True).private = asked.get("private", asked.get("visibility") == "private")
        return {}

    def info(self, kind, name, revision):
        repo = self.open(kind, name)
        sha = repo.resolve(revision)
        siblings = [{"rfilename": path} for path in repo.commits[sha]]
        card = repo.commits[sha].get("README.md", b"").decode().split("---\n")
        fields = (yaml.safe_load(card[1]) or {}) if len(card) > 2 else {}
        shown = {key: fields[key] for key in ("pipeline_tag", "library_name") if key in fields}
        return {"id": name, "sha": sha, "private": repo.private, "siblings": siblings, **shown}

    def history(self, kind, name, revision):
        commit = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
        return [{"id": sha, **commit} for sha in reversed(self.open(kind, name).commits)]

    def tree(self, kind, name, revision, path):
        repo, prefix = self.open(kind, name), f"{path}/" if path else ""
        below = [entry for entry in entries(repo.commits[repo.resolve(revision)]) if entry["path"].startswith(prefix)]
        if not below:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        recursive = self.query.get("recursive", [""])[0].lower() == "true"
        return [entry for entry in below if recursive or "/" not in entry["path"].removeprefix(prefix)]

    def paths_info(self, kind, name, revision):
        repo, paths = self.open(kind, name), parse_qs(self.body.decode())["paths"]
        return [entry for entry in entries(repo.commits[repo.resolve(revision)]) if entry["path"] in paths]

    def resolve(self, kind, name, revision, path):
        repo = self.open(kind, name)
        sha = repo.resolve(revision)
        if path not in repo.commits[sha]:
            return 404, {"error": "Entry not found"}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}
        data = repo.commits[sha][path]
        headers = {"X-Repo-Commit": sha, "ETag": f'"{content_id(path, data)}"', "Accept-Ranges": "bytes"}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            return 206, data[first : last + 1], {**headers, "Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return 200, data, headers


class HubServer(ThreadingHTTPServer):
    request_queue_size = 64
    handler = Handler

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.lfs, self.faults, self.requests = {}, {}, [], []
        # The seconds that clients have been asked to sleep, which pass at once.
        self.waits, self.window = [], None
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, name, files, kind="model", private=False):
        """Make a repo that holds `files`, a dictionary of names and bytes."""
        repo = self.repos[kind, name] = Repo(private)
        repo.commit({".gitattributes": b"*.safetensors filter=lfs\n", **files})
        return repo

    def fail(self, request, kind, times=float("inf"), message="Injected fault", headers=None):
        """Spoil the next requests whose "METHOD /path" matches the pattern."""
        self.faults.append(Fault(request, kind, times, message, headers or {}))

    def use_up_rate_limit(self, request, seconds):
        """Refuse the matching requests until clients have waited so long."""
        self.window = request, sum(self.waits) + seconds

    def next_fault(self, request):
        if self.window and re.search(self.window[0], request) and (left := self.window[1] - sum(self.waits)) > 0:
            headers = {"RateLimit": f'"api";r=0;t={int(left)}', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}
            return Fault(request, 429, 1, "Too many requests", headers)
        for fault in self.faults:
            if fault.times > 0 and re.search(fault.request, request):
                fault.times -= 1
                return fault
        return None

    def stop(self):
        self.shutdown()
        self.server_close()


class ConnectedHub(HubServer):
    """A server that the clients use. They read their settings on import, so this process needs those set by hand."""

    def __init__(self, monkeypatch, tmp_path_factory):
        super().__init__()
        self.patch, self.folders = monkeypatch, tmp_path_factory
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", self.url)
        files = self.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
        monkeypatch.setattr("datasets.config.HUB_DATASETS_URL", files)
        monkeypatch.setattr("datasets.config.USE_PARQUET_EXPORT", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", self.url)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", self.url)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("HF_ENDPOINT", self.url)
        monkeypatch.setattr("polarkit.storage.hub_faults.sleep", self.waits.append)
        clock = SimpleNamespace(**{**vars(time), "sleep": self.waits.append})
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
        self.log_in("hf_alice_write")
        self.set_offline(False)
        self.empty_cache()

    def log_in(self, token):
        self.patch.setenv("HF_TOKEN", token)

    def set_offline(self, offline):
        self.patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        self.patch.setattr("datasets.config.HF_HUB_OFFLINE", offline)
        self.patch.setenv("HF_HUB_OFFLINE", str(int(offline)))

    def empty_cache(self):
        home = self.folders.mktemp("hf_home")
        self.patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(home / "hub"))
        self.patch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(home / "token"))
        self.patch.setattr("datasets.config.HF_DATASETS_CACHE", home / "datasets")
        self.patch.setenv("HF_HOME", str(home))
        self.patch.setenv("HF_HUB_CACHE", str(home / "hub"))


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    server = ConnectedHub(monkeypatch, tmp_path_factory)
    yield server
    server.stop()
