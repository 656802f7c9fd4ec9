"""Real NATS servers on 127.0.0.1. The cluster's nodes read the configuration that is shipped."""

import http.client
import json
import os
import secrets
import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.servers import HOST, ServerProcess, free_port, is_listening
from tests.support.service import eventually

CONFIGURATION = Path(__file__).parents[2] / "deploy/nats/nats.conf"

needs_nats = pytest.mark.skipif(not shutil.which("nats-server"), reason="nats-server is not on PATH")


class Node:
    def __init__(self, folder, name):
        self.name, self.store = name, folder / name
        self.port, self.route_port, self.monitor_port = free_port(), free_port(), free_port()
        self.env, self.child = {}, None

    def start(self):
        self.child = ServerProcess(["nats-server", "--config", CONFIGURATION], env=self.env)

    def kill(self):
        self.child.stop()

    def monitor(self, path):
        """None while it is down or says that it is unwell."""
        try:
            with closing(http.client.HTTPConnection(HOST, self.monitor_port, timeout=10)) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                return json.loads(response.read()) if response.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None


class Cluster:
    """Three nodes. `environment` is what a replica or a worker needs to use it."""

    def __init__(self, folder):
        password = secrets.token_hex(16)
        self.nodes = [Node(Path(folder), f"node-{number}") for number in range(3)]
        self.url = ",".join(f"nats://{HOST}:{node.port}" for node in self.nodes)
        self.environment = {
            "EVALSINKS_QUEUE_USER": "evalsinks",
            "EVALSINKS_QUEUE_PASSWORD": password,
            "EVALSINKS_REDACTION_KEY": secrets.token_hex(16),
            "EVALSINKS_TOKEN": secrets.token_hex(16),
        }
        for node in self.nodes:
            values = {
                "NAME": node.name,
                "LISTEN": f"{HOST}:{node.port}",
                "CLUSTER_LISTEN": f"{HOST}:{node.route_port}",
                "MONITOR": f"{HOST}:{node.monitor_port}",
                "STORE": str(node.store),
                "PASSWORD": password,
                "ROUTES": [f"nats://route:{password}@{HOST}:{other.route_port}" for other in self.nodes],
            }
            node.env = {"PATH": os.environ["PATH"]} | {f"NATS_{name}": json.dumps(v) for name, v in values.items()}

    def __enter__(self):
        for _ in range(5):
            for node in self.nodes:
                node.start()
            if self._has_formed():
                return self
            # Now and then 2.10 leaves a node out of a cluster whose nodes all start at once, and never takes it in.
            for node in self.nodes:
                node.kill()
                shutil.rmtree(node.store)
        raise RuntimeError("the three nodes did not form a cluster")

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()

    def _has_formed(self, seconds=30):
        deadline = time.monotonic() + seconds
        for node in self.nodes:
            node.child.wait_until(lambda node=node: node.monitor("/healthz") or time.monotonic() > deadline)
        if not all(node.monitor("/healthz") for node in self.nodes):
            return False
        return all(node.monitor("/jsz")["meta_cluster"]["cluster_size"] == 3 for node in self.nodes)

    def stream(self, name):
        """The stream's details, as its leader has them."""

        def find():
            for node in self.nodes:
                for account in (node.monitor("/jsz?streams=true&config=true") or {}).get("account_details", ()):
                    for stream in account.get("stream_detail", ()):
                        if stream["name"] == name.upper() and stream["cluster"].get("leader") == node.name:
                            return stream | {"leader": node}
            return None

        return eventually(find)


def single_server(folder, configuration):
    """One node with JetStream and this configuration, and its port."""
    port, path = free_port(), Path(folder) / "nats.conf"
    path.write_text(f'listen: "{HOST}:{port}"\njetstream {{ store_dir: "{folder}/store" }}\n{configuration}')
    return ServerProcess(["nats-server", "--config", path]).wait_until(lambda: is_listening(port)), port
