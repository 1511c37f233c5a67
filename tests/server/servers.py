"""Real server processes on loopback, and ways to talk to them."""

import json
import os
import socket
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from openai import DefaultHttpxClient, OpenAI

from minillm.course import tiny_model
from minillm.course.server_process import ServerProcess

JSON = {"Content-Type": "application/json"}
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 8192
ENDLESS = {"prompt": "Once", "max_tokens": CONTEXT - 10, "ignore_eos": True}


def start(*flags, model=None, env=None, **options):
    """In float32, with a small pool, on one thread: the clients need a core too."""
    sizes = ["--dtype", "float32", "--max-num-seqs", 32, "--num-gpu-blocks-override", CONTEXT // 16]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    named = ["--served-model-name", "m"]
    return ServerProcess(model or tiny_model(), *sizes, *named, *flags, env=env, **options)


def client_of(server, api_key="none"):
    direct = DefaultHttpxClient(trust_env=False)  # whatever proxy the machine has
    url = f"{server.url}/v1"
    return OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=120, http_client=direct)


def connect(server):
    return HTTPConnection(urlsplit(server.url).netloc, timeout=120)


def send(server, path, body=None, headers=JSON):
    """The status and the JSON of the answer. A dict is sent as JSON, and anything else as it is."""
    with closing(connect(server)) as connection:
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        response = connection.getresponse()
        return response.status, json.load(response, parse_constant=refuse_constant)


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def send_unread(server, body, path=COMPLETIONS, narrow=False):
    """An open connection with a request on it. If narrow, little fits in its receive buffer."""
    connection = connect(server)
    if narrow:
        connection.sock = socket.socket()
        connection.sock.settimeout(120)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect((connection.host, connection.port))
    connection.request("POST", path, json.dumps(body), JSON)
    return connection


def read_events(connection):
    with closing(connection):
        *events, rest = connection.getresponse().read().decode().split("\n\n")
    assert rest == "" and all(event.startswith("data: ") for event in events)
    return ["[DONE]" if event == "data: [DONE]" else json.loads(event[6:]) for event in events]
