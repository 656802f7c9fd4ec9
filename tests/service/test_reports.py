import gzip
import time

import pytest

from evalsinks import decode
from tests.benchmarks.workload import document
from tests.service.helpers import all_bytes, fake_key, report
from tests.support.service import eventually


def test_a_report_is_accepted_and_its_delivery_can_be_followed(service):
    answer = service.post("/v1/reports", body := report("first"))
    assert (answer.status, list(answer.json)) == (202, ["id"])
    receipt = service.get(f"/v1/deliveries/{answer.json['id']}?wait=60").json
    assert receipt["ok"]
    assert receipt["outcomes"] == {
        str(service.reports): {"state": "delivered", "attempts": 1, "error": None, "notes": []}
    }
    assert (service.reports / "first.json").read_bytes() == body


def test_a_byte_order_mark_changes_nothing(service):
    body = report("marked")
    assert service.post("/v1/reports?wait=60", "\ufeff".encode() + body).status == 200
    assert (service.reports / "marked.json").read_bytes() == body


def test_sending_twice_leaves_one_file(service):
    body = report("twice")
    assert [service.post("/v1/reports?wait=60", body).status for _ in range(2)] == [200, 200]
    assert (service.reports / "twice.json").read_bytes() == body
    assert not (service.reports / "superseded/twice").exists()


def test_a_report_sent_again_replaces_what_came_between(service):
    first, between = report("again", score=0.1), report("again", score=0.9)
    for body in (first, between, first):
        service.post("/v1/reports?wait=60", body)
    assert (service.reports / "again.json").read_bytes() == first


def test_a_late_retry_does_not_replace_a_newer_report(service):
    old, new, stamp = report("late", score=0.1), report("late", score=0.9), {"Evalsinks-Stamp": str(time.time_ns())}
    service.post("/v1/reports?wait=60", new)
    answers = [service.post("/v1/reports?wait=60", old, stamp).json for _ in range(2)]
    assert answers[0] == answers[1]
    assert "superseded/" in answers[0]["outcomes"][str(service.reports)]["notes"][0]
    assert (service.reports / "late.json").read_bytes() == new


@pytest.mark.parametrize(
    ("stamp", "problem"),
    [
        ("1800000000", (400, "invalid")),
        ("soon", (400, "invalid")),
        ("\u00b2", (400, "invalid")),
        ("9" * 19, (409, "clock_ahead")),
    ],
)
def test_a_senders_stamp_is_bounded(service, stamp, problem):
    assert service.post("/v1/reports", report("stamped"), {"Evalsinks-Stamp": stamp}).problem == problem


@pytest.mark.parametrize("samples", [1, 200, 2000], ids=["on the loop", "on a thread", "in a child"])
def test_what_arrives_is_sealed_again_whatever_its_size(service, tokens, samples):
    secrets = [fake_key(), "TICKET-4711", tokens["reader"]]
    body = document(samples, report_id=f"sealed-{samples}").replace(b"agent-2026-12", " ".join(secrets).encode())
    answer = service.post("/v1/reports?wait=60", body, {"Evalsinks-Streamed": "report"})
    assert answer.status == 200
    assert len(answer.json["redactions"]) == 3
    stored = decode((service.reports / f"sealed-{samples}.json").read_bytes())
    everything = all_bytes(service.reports) + all_bytes(service.state) + service.child.output.encode()
    assert [secret for secret in secrets if secret.encode() in everything] == []
    service.post(
        "/v1/reports?wait=60", document(1, report_id="small").replace(b"agent-2026-12", " ".join(secrets).encode())
    )
    assert stored.target == decode((service.reports / "small.json").read_bytes()).target


@pytest.mark.parametrize("samples", [1, 2000])
@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        (b'"suite"', b'"CANARY"', "invalid"),
        (b'"pass"', b'"CANARY"', "invalid"),
        (b'"report/v1"', b'"CANARY"', "unknown_version"),
        (b'"samples":[', b"CANARY", "invalid"),
        (b"support-agent@v1", b"../CANARY", "invalid"),
    ],
)
def test_an_invalid_report_is_refused_without_an_echo(service, samples, old, new, code):
    answer = service.post("/v1/reports", document(samples).replace(old, new, 1))
    assert answer.problem == (400, code)
    assert "CANARY" not in answer.body.decode() + service.child.output


def test_gzip_works_also_in_several_members(service):
    body = document(1500, report_id="zipped")
    zipped = gzip.compress(body[:100]) + gzip.compress(body[100:])
    assert service.post("/v1/reports?wait=60", zipped, {"Content-Encoding": "gzip"}).status == 200
    assert (service.reports / "zipped.json").read_bytes() == body


def test_a_broken_or_unknown_encoding_is_refused(service):
    for body in (report(), gzip.compress(report())[:-4], b""):
        assert service.post("/v1/reports", body, {"Content-Encoding": "gzip"}).problem == (400, "invalid")
    assert service.post("/v1/reports", report(), {"Content-Encoding": "br"}).problem == (415, "unsupported_encoding")


@pytest.mark.parametrize("query", ["to=elsewhere", "wait=-1", "wait=nan", "wait=61", "wait=CANARY"])
def test_a_client_cannot_choose_a_destination_or_wait_for_ever(service, query):
    answer = service.post(f"/v1/reports?{query}", report("query"))
    assert answer.problem == (400, "invalid")
    assert b"CANARY" not in answer.body
    assert not (service.reports / "query.json").exists()


def test_a_mistyped_delivery_is_unknown_rather_than_delivered(service):
    writer, row, check = service.post("/v1/reports", report("typo")).json["id"].split("-")
    for id in (f"{writer}-{row}0-{check}", "nothing", "~"):
        assert service.get(f"/v1/deliveries/{id}").problem == (404, "not_found")


def test_a_dead_letter_is_shown_and_can_be_sent_again(service):
    (service.reports / "blocked.json").mkdir(parents=True)
    answer, name = service.post("/v1/reports?wait=60", body := report("blocked")), str(service.reports)
    assert (answer.status, answer.json["outcomes"][name]["state"]) == (202, "dead")
    sink = service.sinks()[name]
    assert (sink["health"], sink["dead"], sink["error"]["kind"]) == ("dead_letters", 1, "rejected")
    assert service.metrics()["evalsinks_dead", name] == 1

    (service.reports / "blocked.json").rmdir()
    assert service.post("/v1/sinks/retry?sink=other").problem == (404, "not_found")
    assert service.post("/v1/sinks/retry").json == {"retried": 1}
    assert service.get(f"/v1/deliveries/{answer.json['id']}?wait=60").json["ok"]
    assert (service.reports / "blocked.json").read_bytes() == body
    eventually(lambda: service.sinks()[name]["health"] == "ok")


def test_metrics_count_what_happened(service):
    service.post("/v1/reports?wait=60", report("warm").replace(b"agent-1", b"TICKET-1"))
    eventually(lambda: not service.sinks()[str(service.reports)]["pending"])
    before, name = service.metrics(), str(service.reports)
    service.post("/v1/reports?wait=60", report("counted").replace(b"case-2", b"case-2 TICKET-2"))
    service.post("/v1/reports", b"{")
    after = service.metrics()
    for key in [
        ("evalsinks_accepted_total", "report"),
        ("evalsinks_delivered_total", name),
        ("evalsinks_redactions_total", "ticket"),
        ("evalsinks_refused_total", "invalid"),
        ("evalsinks_accept_latency_seconds_count",),
        ("evalsinks_delivery_latency_seconds_count", name),
    ]:
        assert after[key] - before.get(key, 0) == 1, key
    for idle in ("retried_total", "backlog_bytes", "oldest_seconds", "pending"):
        assert after[f"evalsinks_{idle}", name] == 0
