import gzip
import http.client
import socket
from contextlib import ExitStack

import pytest

from tests.benchmarks.workload import document
from tests.service.helpers import report
from tests.support.servers import HOST
from tests.support.service import Answer, ServiceProcess, eventually

MIB = 1 << 20


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    limits = f"""max_body_bytes = {8 * MIB}, max_bytes_in_flight = {8 * MIB}, max_requests = 4, max_connections = 12,
        decode_memory_bytes = {256 * MIB}, min_bytes_per_second = 100_000, read_timeout = 1.5""".replace("\n", "")
    with ServiceProcess(tmp_path_factory.mktemp("tight"), settings=f"service.limits = {{ {limits} }}") as process:
        yield process


@pytest.fixture
def connect(tight):
    with ExitStack() as stack:

        def connect(sent=b""):
            connection = stack.enter_context(socket.create_connection((HOST, tight.port), timeout=60))
            connection.sendall(sent)
            return connection

        yield connect
    eventually(lambda: tight.post("/v1/reports", report()).status == 202)


def head(service, length):
    headers = f"Authorization: Bearer {service.token}\r\nContent-Length: {length}\r\nExpect: 100-continue"
    return f"POST /v1/reports HTTP/1.1\r\n{headers}\r\n\r\n".encode()


def answer_on(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return Answer(response.status, response.headers, response.read())


def test_a_declared_size_past_the_limit_is_refused_before_the_body(tight, connect):
    assert answer_on(connect(head(tight, 8 * MIB + 1))).problem == (413, "too_large")


def test_the_limit_holds_without_a_length_and_after_decompression(tight):
    assert tight.post("/v1/reports", iter([b" " * MIB] * 9)).problem == (413, "too_large")
    assert tight.post("/v1/reports", gzip.compress(b" " * 9 * MIB), {"Content-Encoding": "gzip"}).problem == (
        413,
        "too_large",
    )


def test_slow_clients_get_408(tight, connect):
    silent, half_a_head, half_a_body = connect(), connect(b"POST /v1/rep"), connect(head(tight, 10) + b"{")
    second_request = connect(b"GET /healthz HTTP/1.1\r\n\r\n")
    assert answer_on(second_request).status == 200
    second_request.sendall(b"GET /hea")
    refused = connect(head(tight, 9 * MIB))
    assert answer_on(refused).status == 413
    refused.sendall(b"more")
    for connection in (silent, half_a_head, half_a_body, second_request):
        assert answer_on(connection).problem == (408, "too_slow")
    assert refused.recv(1) == b""


def test_a_trickle_does_not_keep_a_request_open(tight, connect):
    connection = connect(head(tight, 100_000))
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.settimeout(0.2)
    for _ in range(100):
        try:
            connection.recv(1, socket.MSG_PEEK)
            break
        except TimeoutError:
            connection.sendall(b" ")
    else:
        pytest.fail("the request is still open")
    assert answer_on(connection).problem == (408, "too_slow")


def test_too_many_requests_get_429_while_health_answers(tight, connect):
    def refusal():
        connect(head(tight, 10))
        return (answer := tight.post("/v1/reports", report())).status == 429 and answer

    answer = eventually(refusal)
    assert (answer.problem, answer.headers["retry-after"]) == ((429, "busy"), "1")
    assert tight.get("/healthz").status == 200


def test_large_bodies_leave_memory_for_small_ones(tight, connect):
    connect(head(tight, 6 * MIB) + b" " * (6 * MIB - 1))

    def is_refused():
        with connect(head(tight, 2 * MIB)) as connection:
            return connection.recv(12) == b"HTTP/1.1 429"

    eventually(is_refused)
    assert tight.post("/v1/reports", report()).status == 202


def test_too_many_connections_get_503(connect):
    answer = answer_on([connect() for _ in range(13)][-1])
    assert (answer.problem, answer.headers["retry-after"]) == ((503, "busy"), "1")


def test_broken_http_and_endless_headers_are_problems(connect):
    assert answer_on(connect(b"CANARY\r\n\r\n")).problem == (400, "invalid")
    assert answer_on(connect(b"GET /healthz HTTP/1.1\r\nA: ".ljust(65537, b"a"))).problem == (431, "too_large")


@pytest.mark.skipif("sys.platform != 'linux'", reason="only Linux limits a process's memory")
def test_a_document_that_is_costly_to_refuse_is_cut_short(tight):
    body = b'{"version":"report/v1","report":{"samples":[%b{}]}}' % ((b"[" * 50 + b"]" * 50 + b",") * 80_000)
    answer = tight.post("/v1/reports", body)
    assert answer.problem == (413, "too_large")
    assert "memory" in answer.json["detail"]
    assert tight.post("/v1/reports", document(2000)).status == 202


def test_decoding_has_a_time_limit(tmp_path):
    with ServiceProcess(tmp_path, settings="service.limits.decode_timeout = 0.01") as service:
        answer = service.post("/v1/reports", document(2000))
        assert answer.problem == (413, "too_large")
        assert "time" in answer.json["detail"]
