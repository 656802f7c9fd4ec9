"""Markers, users' own rules, failures, threads and forks."""

import re
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from evalsinks.redaction.scrubbing import RedactionError, Scrubbed, Scrubber, fingerprints, remember_secret, scanner
from tests.support import secrets

KEY = b"a key for tests"
EMAIL = "jo@example.com"


def test_a_marker_is_stable_short_and_safe_in_a_file_name(scrubber):
    marker = scrubber.marker("email", EMAIL)
    assert (
        marker == "[email.fphs.tgsrvvvcnfcdbhvq]"
    )  # Stored reports are compared by their markers, so this must not change.
    assert marker.split(".")[1] == scrubber.fingerprint


def test_markers_differ_by_value_and_by_key(scrubber):
    other = Scrubber(b"another key")
    assert len({scrubber.marker("email", f"{number}{EMAIL}") for number in range(5000)}) == 5000
    assert other.scrub(EMAIL).split(".")[2] != scrubber.scrub(EMAIL).split(".")[2]
    texts = ["plain", "[a.b.c]", f"case {scrubber.scrub(EMAIL)}", other.scrub(EMAIL)]
    assert fingerprints(texts) == {scrubber.fingerprint, other.fingerprint}
    assert scrubber.fingerprint != other.fingerprint


def test_changes_gives_only_the_texts_that_change_with_each_kind(scrubber):
    text = f"{EMAIL} {secrets.api_key()} {EMAIL}"
    expected = Scrubbed(scrubber.scrub(text), ("email", "anthropic_key", "email"))
    assert scrubber.changes(["", "plain", text, text]) == {text: expected}
    assert scrubber.changes([]) == {}


def test_no_match_spans_two_texts(scrubber):
    key = secrets.private_key()[:70]
    assert set(scrubber.changes(["password=", "hunter22", "jo@", "example.com", key, "plain"])) == {key}


def test_a_batch_of_many_blocks_loses_no_text(scrubber):
    texts = [f"{number} {'word ' * (number % 7) ** 4}{EMAIL}" for number in range(300)] + [""] * 3
    assert {text: result.text for text, result in scrubber.changes(texts).items()} == {
        text: text.replace(EMAIL, scrubber.marker("email", EMAIL)) for text in texts[:300]
    }


def test_surrogates_and_nuls_are_kept(scrubber):
    text = "\ud800\x00é\xff {} \udfff\ud83d\ude00\x00"
    assert scrubber.scrub(text.format(EMAIL)) == text.format(scrubber.marker("email", EMAIL))


def test_scrub_credentials_leaves_personal_data():
    scrubber = Scrubber(KEY, detectors=[lambda text: [(0, 4, "person")]])
    url = "http://jo:{}@203.0.113.9/home/jo"
    assert scrubber.scrub_credentials(url.format("hunter22")) == url.format(scrubber.marker("password", "hunter22"))


@pytest.mark.parametrize("template", ["{}", "password={}", '{{"api_key": "{}"}}', "http://jo:{}@db", "/home/{}/a"])
@pytest.mark.parametrize("kind", ["password", "phone", "customer_id"])
def test_markers_of_any_key_and_kind_pass(scrubber, template, kind):
    text = template.format(Scrubber(b"another key").marker(kind, "value"))
    assert scrubber.scrub(text) == text


@pytest.mark.parametrize("secret", ["sk_live_" + "a1b2c3" * 4, "plum_orchard_9", secrets.card_number()])
def test_a_secret_cannot_pose_as_a_marker(scrubber, secret):
    remember_secret("plum_orchard_9")
    _, fingerprint, pseudonym = scrubber.marker("email", EMAIL)[:-1].split(".")
    for text in (
        f"[x_{secret[:30]}.{fingerprint}.{pseudonym}]",
        f"[email.{fingerprint}.{secret}]",
        f"password={scrubber.scrub(EMAIL)}{secret}",
    ):
        assert secret[:14] not in scrubber.scrub(text)


def test_a_pattern_masks_its_match_or_its_value_group():
    scrubber = Scrubber(KEY, patterns={"customer": r"CUST-\d+", "room": r"room (?P<value>\pL\d+)"})
    customer, room = scrubber.marker("customer", "CUST-12"), scrubber.marker("room", "É7")
    assert scrubber.scrub("é CUST-12, room É7") == f"é {customer}, room {room}"
    assert scrubber.scrub(f"{room} CUST-12") == f"{room} {customer}"
    assert "12" not in scrubber.scrub("id=CUST%2D12")


@pytest.mark.parametrize("pattern", [r"^P\d+$", r"\AP\d+\z", r"(?-m)^P\d+$"])
def test_a_pattern_is_anchored_to_each_text(pattern):
    assert set(Scrubber(KEY, patterns={"patient": pattern}).changes(["a", "P1", "a\nP2", "P3 a", "b"])) == {"P1"}


@pytest.mark.parametrize(("name", "pattern"), [("ahead", "plum(?=a)"), ("empty", "(plum)*"), ("Bad Name", "plum")])
def test_a_bad_pattern_is_refused_by_name(name, pattern, capfd):
    with pytest.raises(ValueError, match=name) as caught:
        Scrubber(KEY, patterns={name: pattern})
    assert "plum" not in str(caught.value) + capfd.readouterr().err
    assert caught.value.__context__ is None


def test_bad_arguments_are_refused(scrubber):
    with pytest.raises(ValueError, match="empty"):
        Scrubber(b"")
    with pytest.raises(TypeError, match="list of strings"):
        Scrubber(KEY, literals="plum")
    with pytest.raises(ValueError, match="kind"):
        scrubber.marker("a.b", "value")


@pytest.mark.parametrize("others", [0, 200])
def test_literals_are_masked_however_short(others):
    scrubber = Scrubber(KEY, literals=["Zoë", "", "secret", *(f"project-{number}!" for number in range(others))])
    assert (
        scrubber.scrub("Zoë's secret") == f"{scrubber.marker('secret', 'Zoë')}'s {scrubber.marker('secret', 'secret')}"
    )


def test_allowed_values_pass_but_not_their_neighbours():
    scrubber = Scrubber(KEY, allow=["help@example.com", "build-10.2.14.15-rc", "203.0.113.1"])
    texts = ["ask help@example.com", "build-10.2.14.15-rc", "self.help@example.com", "203.0.113.12", "10.2.14.15"]
    assert list(scrubber.changes(texts)) == texts[2:]


def test_a_detector_counts_in_characters():
    scrubber = Scrubber(KEY, detectors=[lambda text: [(*m.span(), "PERSON") for m in re.finditer("Zoë|mail", text)]])
    expected = f"日本 {scrubber.marker('person', 'Zoë')} {scrubber.marker('email', EMAIL)}"
    text = f"日本 Zoë {EMAIL}"
    assert scrubber.changes(["é", text]) == {text: Scrubbed(expected, ("person", "email"))}


def test_a_chain_of_matches_that_uncover_each_other_is_masked_whole():
    scrubber = Scrubber(KEY, patterns={"digit": r"\b\d"})
    assert scrubber.scrub("a 12") == f"a {scrubber.marker('digit', '1')}{scrubber.marker('digit', '2')}"
    assert scrubber.scrub("a 1234567890") == scrubber.marker("secret", "a 1234567890")


def raises(text):
    raise KeyError(text)


@pytest.mark.parametrize(
    "detector", [raises, lambda text: [(0, 99, "name")], lambda text: [(0, 1, text)], lambda text: None]
)
def test_a_failing_detector_raises_and_quotes_nothing(detector):
    scrubber, text = Scrubber(KEY, detectors=[detector]), "plum orchard"
    try:
        raises(text)
    except KeyError:
        with pytest.raises(RedactionError) as caught:
            scrubber.scrub(text)
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    assert "plum" not in "".join(traceback.format_exception(caught.value))


def test_an_engine_failure_is_not_taken_for_no_match(scrubber, monkeypatch):
    monkeypatch.setattr(scanner._GATE, "_compiled", SimpleNamespace(Match=lambda data: []))
    with pytest.raises(RedactionError):
        scrubber.scrub(EMAIL)


def test_one_scrubber_serves_many_threads(scrubber):
    batches = [[fake.value for fake in secrets.credentials(seed)] for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(scrubber.changes, batches))
    assert results == [scrubber.changes(batch) for batch in batches]


def run_python(script):
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=120)


def test_a_child_forked_while_a_thread_scrubs_can_scrub():
    run_python("""if True:
        import base64, os, signal, threading
        from evalsinks.redaction.scrubbing import Scrubber

        scrubber = Scrubber(b"key")
        expected = scrubber.scrub("jo@example.com")

        def noise():
            return base64.b85encode(os.urandom(20_000)).decode()

        def keep_the_automata_growing():
            while True:
                scrubber.scrub(noise())

        threading.Thread(target=keep_the_automata_growing, daemon=True).start()
        for _ in range(8):
            text = noise()
            if (child := os.fork()) == 0:
                signal.alarm(60)
                scrubber.scrub(text)
                os._exit(scrubber.scrub("jo@example.com") != expected)
            assert os.waitpid(child, 0)[1] == 0
        os._exit(0)
    """)


def test_a_forked_child_compiles_its_own_patterns():
    run_python("""if True:
        import os
        from evalsinks.redaction.scrubbing.automata import Pattern

        pattern = Pattern("a+")
        parents = pattern.search(b"a").re
        if (child := os.fork()) == 0:
            os._exit(pattern.search(b"a").re is parents)
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("module", ["phonenumbers.phonemetadata", "phonenumbers.data.region_GB"])
def test_a_child_forked_while_a_thread_loads_the_phone_library_can_scrub(module):
    run_python(f"""if True:
        import os, signal, sys, threading
        from evalsinks.redaction.scrubbing import Scrubber

        scrub, number = Scrubber(b"key").scrub, "+44 20 7946 0000"
        loading, forking = threading.Event(), threading.Event()

        def pause(event, arguments):
            if event == "import" and arguments[0] == "{module}":
                loading.set()
                forking.wait()

        sys.addaudithook(pause)
        os.register_at_fork(before=forking.set)
        threading.Thread(target=scrub, args=[number]).start()
        loading.wait()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(scrub(number) == number)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_the_phone_library_loads_only_for_a_candidate():
    run_python("""if True:
        import sys
        from evalsinks.redaction.scrubbing import Scrubber

        Scrubber(b"key").scrub("case-0000123 at 2026-12-01 10:00:00 +0000 by jo@example.com")
        assert "phonenumbers" not in sys.modules
        Scrubber(b"key").scrub("+44 20 7946 0000")
        assert "phonenumbers" in sys.modules
    """)


async def test_loading_a_regions_numbers_is_allowed_on_the_event_loop(scrubber):
    assert scrubber.changes(["+61 2 5550 1234"])["+61 2 5550 1234"].kinds == ("phone",)
