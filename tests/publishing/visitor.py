"""A built Space, served as the Hub serves it, and a visitor who asks its model."""

import ssl
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import metadata_load
from playwright.sync_api import expect

LARGE = (".gguf", ".wasm")


class Files(SimpleHTTPRequestHandler):
    """Sends a large file's request on to `cdn`. Without one it is the CDN, which knows no types."""

    def __init__(self, *arguments, extra, cdn=None, **options):
        self.extra, self.cdn = extra, cdn
        super().__init__(*arguments, **options)

    def do_GET(self):
        if not (self.cdn and self.path.endswith(LARGE)):
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", self.cdn + self.path)
        self.end_headers()

    def guess_type(self, path):
        return super().guess_type(path) if self.cdn else "application/octet-stream"

    def end_headers(self):
        for header in self.extra.items():
            self.send_header(*header)
        super().end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def _server(folder, tls, **options):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=folder, **options)) as http:
        http.socket = tls.wrap_socket(http.socket, server_side=True)
        threading.Thread(target=http.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"https://127.0.0.1:{http.server_port}"
        finally:
            http.shutdown()


@contextmanager
def visit(browser, folder, isolated=False, script="", **options):
    """Open a Space. With `isolated`, it is sent with the headers that its card asks for."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as pem:
        command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout -"
        pem.write(subprocess.run(command.split(), capture_output=True, check=True).stdout)
        pem.flush()
        tls.load_cert_chain(pem.name)
    headers = metadata_load(folder / "README.md")["custom_headers"] if isolated else {}
    with (
        _server(folder, tls, extra={"Access-Control-Allow-Origin": "*"}) as cdn,
        _server(folder, tls, extra=headers, cdn=cdn) as address,
        browser.new_page(ignore_https_errors=True, **options) as page,
    ):
        page.add_init_script(script)
        page.goto(address)
        yield page


def load(page):
    """Press the button, and return what the page says once the wait is over."""
    page.get_by_role("button", name="Download the model").click()
    expect(page.locator("#ask-progress")).to_be_hidden(timeout=600_000)
    return page.locator("#ask-status").inner_text()


def ask(page, *values):
    for field, value in zip(page.locator("#ask textarea").all(), values, strict=False):
        field.fill(value)
    page.locator("#ask-send").click()
    expect(page.locator("#ask-send")).to_have_text("Ask", timeout=600_000)
    return page.locator("#ask-answer").text_content()
