"""moto's S3 server on the given port. Each line of input opens or closes the port, so the data outlives an outage."""

import sys
import threading

from moto.server import create_backend_app
from werkzeug.serving import make_server


def one_at_a_time(app):
    """moto checks a write's condition and stores it in two steps, where S3 takes one."""
    lock = threading.Lock()

    def locked(environ, start_response):
        with lock:
            return list(app(environ, start_response))

    return locked


def main(port):
    app = one_at_a_time(create_backend_app("s3"))
    while sys.stdin.readline():
        server = make_server("127.0.0.1", port, app, threaded=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        sys.stdin.readline()
        server.shutdown()
        server.server_close()


if __name__ == "__main__":
    main(int(sys.argv[1]))
