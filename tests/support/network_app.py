"""A task that says who it is over TCP and UDP, and that calls others when a test asks it to."""

import json

import httpx

from support.services import tasks_of

_PROGRAM = """
import http.server, json, os, signal, socket, sys, threading

me, port = sys.argv[1], int(sys.argv[2])
address = os.environ.get("LISTEN", "0.0.0.0")
state = {"healthy": "SICK" not in os.environ}
sockets = {}


def tcp(host, port):
    with socket.create_connection((host, port), 5) as connection:
        connection.sendall(b"GET /who HTTP/1.0\\r\\n\\r\\n")
        return connection.makefile().read().split("\\n")[-1]


def udp(host, port):
    # One socket for each target, kept for as long as the task runs.
    if (host, port) not in sockets:
        sockets[host, port] = socket.socket(type=socket.SOCK_DGRAM)
        sockets[host, port].connect((host, port))
        sockets[host, port].settimeout(0.5)
    sockets[host, port].send(b"who")
    return sockets[host, port].recv(100).decode()


def resolve(name):
    return " ".join(each[4][0] for each in socket.getaddrinfo(name, 1, socket.AF_INET, 1))


def set_health(healthy):
    state["healthy"] = healthy


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        sick = self.path == "/health" and not state["healthy"]
        self.answer(503 if sick else 200, self.client_address[0] if self.path == "/peer" else me)

    def do_POST(self):
        name, *arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            self.answer(200, str(globals()[name](*arguments)))
        except OSError as error:
            self.answer(200, type(error).__name__)

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def answer_udp():
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind((address, port))
    while True:
        server.sendto(me.encode(), server.recvfrom(100)[1])


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
threading.Thread(target=answer_udp, daemon=True).start()
socket.getfqdn = str  # The server would look its own address up.
http.server.ThreadingHTTPServer((address, port), Handler).serve_forever()
"""

# What `tcp` and `resolve` answer when they fail.
REFUSED, UNKNOWN = "ConnectionRefusedError", "gaierror"


def app(name, image, *, on=None, **fields):
    """A job whose tasks listen on port 80 and answer `JOB-INDEX`. `on` is the number of a host."""
    job = {
        "name": name,
        "image": image.name,
        "network": "private",
        "command": ["python3", "-S", "/app.py", name + "-${task.index}", "${ports.web}"],
        "files": {"/app.py": {"text": _PROGRAM}},
        "ports": {"web": {"to": 80}},
        "resources": {"cpu": 1},
        "health": {"http": "/health", "interval": "200ms", "timeout": "20s", "failures": 1},
        "update": {"min_healthy": "100ms", "max_unavailable": "100%"},
    }
    return job | ({"placement": {"require": {"datacenter": f"dc-{on}"}}} if on else {}) | fields


class App:
    """One task of such a job, called at its host's port. It needs no control plane."""

    def __init__(self, client, job, index=0):
        self.task = tasks_of(client, job)[index]
        self.socket = (self.task.address, self.task.ports["web"])
        self._url = "http://{}:{}".format(*self.socket)

    def get(self, path):
        return _http.get(self._url + path).text

    def ask(self, *call):
        return _http.post(self._url, content=json.dumps(call)).text

    def reaches(self, name, port=80, tries=40):
        """Everyone who answers."""
        return {self.ask("tcp", name, port) for _ in range(tries)}


_http = httpx.Client(trust_env=False, timeout=60)
