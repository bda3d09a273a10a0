"""Places to fetch models from, all on loopback: a web server, and archives to put on it."""

import hashlib
import io
import json
import tarfile
import tempfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tests.support.server import SCRIPTED


def safetensors(note=""):
    """A whole file that holds no tensor. It is ASCII, so tests can treat it as text."""
    header = json.dumps({"__metadata__": {"note": note}})
    return len(header).to_bytes(8, "little").decode() + header


def write_sparse_weights(file, size):
    """A whole safetensors file with one matrix of this many bytes, which takes no room on disk."""
    header = json.dumps({"w": {"dtype": "F32", "shape": [1, size // 4], "data_offsets": [0, size]}}).encode()
    with file.open("wb") as weights:
        weights.truncate(weights.write(len(header).to_bytes(8, "little") + header) + size)


# It passes `rollserve check`, though no worker could load it.
CHECKPOINT = {"config.json": '{"model_type": "llama"}', "model.safetensors": safetensors(), "tokenizer.json": "{}"}


def gguf_parts(name, parts=1, kind="Q4_0", template=None):
    """The content of each part by its name, for a Llama of one layer that is 256 wide and has only zeros."""
    import gguf
    import numpy as np

    from tests.support.gguf_files import write

    stored = gguf.GGMLQuantizationType[kind]
    block, block_bytes = gguf.GGML_QUANT_SIZES[stored]
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    sizes |= {"attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-5}
    keys = {"general.architecture": "llama", **{f"llama.{key}": value for key, value in sizes.items()}}
    keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": [*"abcd"], "tokenizer.chat_template": template}
    layer = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    rows = {"token_embd": 4} | {f"blk.0.{module}": 256 for module in layer}
    tensors = {module: (stored, np.zeros((n, 256 // block * block_bytes), np.uint8)) for module, n in rows.items()}
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.zeros(256, np.float32))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, name)).parent.mkdir(exist_ok=True)
        each = -(-len(tensors) // parts) if parts > 1 else 0
        write(file, keys, {f"{module}.weight": one for module, one in tensors.items()}, split_max_tensors=each)
        return {str(part.relative_to(folder)): part.read_bytes() for part in sorted(file.parent.iterdir())}


def _bytes(content):
    return content.encode() if isinstance(content, str) else content


def properties(**values):
    """Of a scripted model. `option_x` stands for `option.x`."""
    pairs = SCRIPTED | {key.replace("option_", "option.", 1): value for key, value in values.items()}
    return {"serving.properties": "".join(f"{key}={value}\n" for key, value in pairs.items())}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(_bytes(content))
    return directory


def files_in(directory):
    return {str(file.relative_to(directory)): file.read_text() for file in directory.rglob("*") if file.is_file()}


def tar_of(files, mode="w:gz"):
    """A content may be a tuple: the entry's type and its target."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (entry.type, entry.linkname), content = content, b""
            entry.size = len(_bytes(content))
            archive.addfile(entry, io.BytesIO(_bytes(content)))
    return data.getvalue()


def zip_of(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append((self.path, self.headers["authorization"]))
        page = self.server.pages.get(unquote(urlsplit(self.path).path))
        if callable(page):
            page(self)
        elif page is None:
            self.answer(404, {"Content-Length": 0})
        else:
            self.send_file(page)

    do_HEAD = do_GET

    def answer(self, status, headers, data=b""):
        self.send_response(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def send_file(self, content, upto=None, headers=None):
        data = _bytes(content)
        known = {"Content-Length": len(data), "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        self.answer(200, known | (headers or {}), data[:upto])

    def log_message(self, *arguments):
        pass


def redirect(url):
    return lambda exchange: exchange.answer(302, {"Location": url, "Content-Length": 0})


class Held:
    """A page that sends its first half, and the rest once `go` is set."""

    def __init__(self, data):
        self.data, self.half, self.go = data, len(data) // 2, threading.Event()

    def __call__(self, exchange):
        exchange.send_file(self.data, self.half)
        self.go.wait()
        exchange.wfile.write(self.data[self.half :])


class Site(ThreadingHTTPServer):
    """`pages` maps a path to its content, or to a function that answers."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.pages, self.requests = {}, []
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def put(self, path, page):
        self.pages[path] = page
        return self.url + path

    def handle_error(self, request, client_address):
        pass  # A client that has the file already hangs up after the headers.

    def __exit__(self, *error):
        for page in self.pages.values():
            if isinstance(page, Held):
                page.go.set()
        self.shutdown()
        self.server_close()
