"""A webhook on loopback that keeps what it is sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver:
    """It answers with `status`, and only while `is_open` is set."""

    def __init__(self):
        self.status, self.refused, self.messages = 200, 0, []
        self.is_open = threading.Event()
        self.is_open.set()
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                owner.is_open.wait()
                status = owner.status
                if status == 200:
                    owner.messages.append((message["title"], message["message"]))
                else:
                    owner.refused += 1
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"json://127.0.0.1:{self._http.server_port}/hook"
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.is_open.set()
        self._http.shutdown()
        self._http.server_close()
