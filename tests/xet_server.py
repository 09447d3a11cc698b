"""The loopback Hub with Xet storage, through which the real Hub takes and serves large files, for the real hf_xet.

It has the first version of each route, to which the client falls back after a 404. A xorb is a block of chunks, and a
shard says which chunks make up each file.
"""

import hashlib
import itertools
import re
import struct
import time

from hub_server import API, ROUTES, ConnectedHub, Handler, Refusal, in_lfs

STORAGE_TOKEN = "xet_token"
CHUNK_HEADER, SHARD_ROW = 8, 48
HAS_VERIFICATION, HAS_SHA256 = 1 << 31, 1 << 30


def hex_of(row):
    return "".join(f"{word:016x}" for word in struct.unpack_from("<4Q", row))


def chunks_of(xorb):
    """Each with its header. The fixture turns compression off."""
    while xorb:
        end = CHUNK_HEADER + int.from_bytes(xorb[1:4], "little")
        yield xorb[:end]
        xorb = xorb[end:]


def files_of(shard):
    """Each file's hash, and its runs of chunks as (xorb, first, end)."""
    rows = (shard[start : start + SHARD_ROW] for start in range(SHARD_ROW, len(shard), SHARD_ROW))
    while not (head := next(rows)).startswith(b"\xff" * 32):
        flags, count = struct.unpack_from("<2I", head, 32)
        yield (
            hex_of(head),
            [(hex_of(row), *struct.unpack_from("<2I", row, 40)) for row in itertools.islice(rows, count)],
        )
        for _ in range(count * bool(flags & HAS_VERIFICATION) + bool(flags & HAS_SHA256)):
            next(rows)


class XetHandler(Handler):
    routes = (
        ("GET", rf"{API}/xet-(?P<access>read|write)-token/[^/]+", "token"),
        ("POST", r"/cas/v1/xorbs/default/(?P<xorb>\w+)", "store_xorb"),
        ("POST", r"/cas(?:/v1)?/shards", "store_shard"),
        ("GET", r"/cas/v1/reconstructions/(?P<file>\w+)", "reconstruction"),
        ("GET", r"/cas/chunks/(?P<xorb>\w+)/(?P<first>\d+)/(?P<end>\d+)", "chunks"),
        *(route for route in ROUTES if not route[2].startswith("lfs_")),
    )

    def answer(self):
        if self.path.startswith("/cas/"):
            self.server.shown_to_storage.add(self.headers.get("Authorization"))
        super().answer()

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def token(self, kind, name, access):
        self.open(kind, name, write=access == "write")
        url, end = f"{self.server.url}/cas", int(time.time()) + 900
        headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": STORAGE_TOKEN, "X-Xet-Token-Expiration": end}
        return 200, {"casUrl": url, "accessToken": STORAGE_TOKEN, "exp": end}, headers

    def store_xorb(self, xorb):
        self.server.xorbs[xorb] = list(chunks_of(self.body))
        return {"was_inserted": True}

    def store_shard(self):
        for file, runs in files_of(self.body):
            content = b"".join(self.unpacked(*run) for run in runs)
            self.server.runs[file] = runs
            self.server.lfs[hashlib.sha256(content).hexdigest()] = content
            self.server.xet_hashes[content] = file
        return {"result": 1}

    def unpacked(self, xorb, first, end):
        return b"".join(chunk[CHUNK_HEADER:] for chunk in self.server.xorbs[xorb][first:end])

    def chunks(self, xorb, first, end):
        return 206, b"".join(self.server.xorbs[xorb][int(first) : int(end)]), {}

    def reconstruction(self, file):
        # The tests' files are small enough for the first request to cover them.
        if not re.match("bytes=0-", self.headers.get("Range", "bytes=0-")):
            raise Refusal(416, "Range not satisfiable")
        terms, places = [], {}
        for xorb, first, end in self.server.runs[file]:
            span, size = {"start": first, "end": end}, len(self.unpacked(xorb, first, end))
            terms.append({"hash": xorb, "unpacked_length": size, "range": span})
            url, last = f"{self.server.url}/cas/chunks/{xorb}/{first}/{end}", size + CHUNK_HEADER * (end - first) - 1
            places.setdefault(xorb, []).append({"range": span, "url": url, "url_range": {"start": 0, "end": last}})
        return {"offset_into_first_range": 0, "terms": terms, "fetch_info": places}

    def resolve(self, kind, name, revision, path):
        status, content, headers = super().resolve(kind, name, revision, path)
        if status == 200 and in_lfs(path):
            route = f"{self.server.url}/api/{kind or 'model'}s/{name}/xet-read-token/{headers['X-Repo-Commit']}"
            headers |= {"X-Xet-Hash": self.server.xet_hashes[content], "X-Xet-Refresh-Route": route}
        return status, content, headers


class XetHub(ConnectedHub):
    handler = XetHandler

    def __init__(self, monkeypatch, tmp_path_factory):
        from huggingface_hub.utils import _xet

        super().__init__(monkeypatch, tmp_path_factory)
        self.xorbs, self.runs, self.xet_hashes, self.shown_to_storage = {}, {}, {}, set()
        settings = {
            "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": f"{self.url}/cas",
            "NO_PROXY": "127.0.0.1",
            "HF_XET_CACHE": str(tmp_path_factory.mktemp("xet")),
            "HF_XET_XORB_COMPRESSION_POLICY": "none",
            # So hf_xet gives up after two requests.
            "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1",
            "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
        # A session reads those settings once.
        monkeypatch.setattr(_xet, "_GLOBAL_XET_HOLDER", _xet.XetSessionHolder())
