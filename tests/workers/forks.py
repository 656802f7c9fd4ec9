"""Fork all through a first delivery to S3, and see that no child hangs: `python -m tests.workers.forks [FORKS]`."""

import os
import sys
import tempfile

from tests.faults.children import script
from tests.support.s3 import S3Server

# A child uses each native lock that our threads take: OpenSSL's, SQLite's, the resolver's and the importer's.
PROGRAM = """
    import hmac, random, signal, socket, sqlite3, ssl, threading, time
    dice, router, children, done = random.Random(sys.argv[2]), BlockingRouter(sys.argv[1]), [], threading.Event()

    def deliver():
        with router.run(suite="s", target="t") as run:
            run.add(sample())
        assert run.delivery.wait(100).ok
        done.set()

    router.__enter__()
    threading.Thread(target=deliver).start()
    while not done.wait(dice.uniform(0, 0.002)):
        if not (child := os.fork()):
            signal.alarm(30)
            hmac.digest(b"key", b"text", "sha256"), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            sqlite3.connect(":memory:").execute("SELECT 1"), socket.getaddrinfo("127.0.0.1", 1)
            if "botocore" in sys.modules:
                import botocore.auth
            os._exit(0)
        children.append(child)
    print(len(children), sum(os.waitpid(child, 0)[1] != 0 for child in children))
"""


def fork_trial(url, forks):
    """The number of programs, of forks, and of children that hung."""
    programs = made = hung = 0
    while made < forks:
        ended = script(PROGRAM, url, programs)
        assert ended.returncode == 0, ended.stderr
        own, failed = map(int, ended.stdout.split())
        programs, made, hung = programs + 1, made + own, hung + failed
    return programs, made, hung


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, S3Server() as s3:
        os.environ.update(s3.environment, EVALSINKS_STATE_DIR=scratch)
        counts = fork_trial(s3.url(s3.new_bucket()), int(sys.argv[1]) if sys.argv[1:] else 2000)
    print("{} programs, {} forks, {} children hung".format(*counts))
