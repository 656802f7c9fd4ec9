import json
import secrets

from evalsinks import encode
from evalsinks.testing import example_report


def report(id="example", **options):
    return encode(example_report(id, **options))


def fake_key():
    return "ghp_" + "".join(
        secrets.choice("abcdefghijkmnpqrstuvwxyzABCDEFGHJKLMNPQRSTUVWXYZ23456789") for _ in range(36)
    )


def samples(*scenarios, status="pass", suite="v1", target="agent"):
    assessment = {"evaluator": "judge", "revision": "v1", "status": status, "duration_nanos": 0}
    listed = [{"scenario_id": scenario, "trial_index": 0, "assessments": [assessment]} for scenario in scenarios]
    return json.dumps({"suite": suite, "target": target, "samples": listed}).encode()


def all_bytes(folder):
    """Every name and every byte under a folder."""
    return b"".join(bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in folder.rglob("*"))
