"""A fake Hugging Face Hub on loopback: it accepts an upload, and embeds the Space in an iframe."""

import base64
import html
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

# A sandboxed iframe that fills the window, and grows to the height that its content requests.
# The messages are those of iframe-resizer, whose child script Gradio bundles.
PARENT_PAGE = """<!doctype html>
<body style="margin: 0; min-height: 100vh; display: flex; flex-direction: column">
<header style="height: 50px">Spaces</header>
<iframe src="SOURCE" scrolling="no" style="border: 0; flex-grow: 1; width: 100%"
  sandbox="allow-downloads allow-forms allow-modals allow-popups allow-same-origin allow-scripts">
</iframe>
<script>
  const frame = document.querySelector("iframe");
  const initMessage = "[iFrameSizer]space:8:false:false:32:true:true:null:bodyOffset";
  const timer = setInterval(() => frame.contentWindow.postMessage(initMessage, "*"), 50);
  addEventListener("message", ({ data }) => {
    const [name, height] = String(data).split(":");
    if (name !== "[iFrameSizer]space") return;
    clearInterval(timer);
    if (Number(height)) frame.style.height = `${height}px`;
  });
</script>"""


class _Handler(BaseHTTPRequestHandler):
    def _send_response(self, content_type, text):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        source = f"{self.server.space_url}/?{urlsplit(self.path).query}"
        self._send_response("text/html", PARENT_PAGE.replace("SOURCE", html.escape(source)))

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.posted_paths.append(self.path)
        response = {"url": f"{hub.url}/spaces/teacher/minigpt"}
        if "/preupload/" in self.path:
            upload_mode = {"uploadMode": "regular", "shouldIgnore": False}
            response["files"] = [file | upload_mode for file in json.loads(body)["files"]]
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            response |= {"commitUrl": f"{response['url']}/commit/1", "commitOid": "1"}
        self._send_response("application/json", json.dumps(response))

    def log_message(self, *_):
        pass


@contextmanager
def start_fake_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url = f"http://localhost:{hub.server_port}"  # cross-site to the Space on 127.0.0.1
        hub.files, hub.posted_paths, hub.space_url = {}, [], ""
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
