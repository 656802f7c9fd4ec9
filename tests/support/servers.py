"""Free ports, certificates and child server processes, all on 127.0.0.1."""

import socket
import subprocess
import tempfile
import time
import weakref
from pathlib import Path

HOST = "127.0.0.1"


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def write_certificates(folder):
    """A new authority's `ca.pem`, and the `public.crt` and `private.key` that it issued to 127.0.0.1."""
    import trustme

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    authority = trustme.CA()
    issued = authority.issue_cert(HOST)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "public.crt")
    issued.private_key_pem.write_to_path(folder / "private.key")
    return folder / "ca.pem"


class ServerProcess:
    """A child process that is ended by `stop()`, or at the latest when this process exits."""

    def __init__(self, command, *, env=None, stdin=subprocess.DEVNULL):
        self._log = tempfile.NamedTemporaryFile(prefix="evalsinks-server-", suffix=".log")  # noqa: SIM115
        arguments = [str(argument) for argument in command]
        self.process = subprocess.Popen(arguments, env=env, stdin=stdin, stdout=self._log, stderr=subprocess.STDOUT)
        self.stop = weakref.finalize(self, _end, self.process, self._log)

    @property
    def output(self):
        """What it has printed so far. Ask before stopping it."""
        return Path(self._log.name).read_text(errors="replace")

    def wait_until(self, ready, seconds=90):
        deadline = time.monotonic() + seconds
        while not ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                output = self.output
                self.stop()
                raise RuntimeError(f"{self.process.args[0]} did not become ready:\n{output[-2000:]}")
            time.sleep(0.02)
        return self


def _end(process, log):
    with log, process:
        process.kill()  # In a forked child this does nothing: Popen finds that the server is not its own.
