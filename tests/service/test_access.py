import re
import subprocess
from pathlib import Path

import pytest

from evalsinks import SettingsError
from evalsinks_service.http.routes import ROUTES
from evalsinks_service.settings import ServiceConfig
from evalsinks_service.tokens import TokenStore
from tests.support.service import ServiceProcess


def test_only_health_is_public():
    assert {route.path for route in ROUTES if route.needs == "public"} == {"/healthz", "/readyz"}


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path}")
def test_every_route_enforces_its_roles(service, tokens, route):
    path = route.path.replace("{id}", "walked")
    for token in ("", "wrong", tokens["admin"][:-1], "\u00e9" * 32):
        answer = service.call(route.method, path, token=token)
        assert answer.status == 200 if route.needs == "public" else answer.problem == (401, "unauthenticated")
    for role, token in tokens.items():
        allowed = role == "admin" or isinstance(route.needs, str) or role in route.needs
        status = service.call(route.method, path, token=token).status
        assert status not in (401, 403, 500) if allowed else status == 403


def test_a_writer_cannot_operate_and_a_reader_cannot_write(service, tokens):
    assert service.post("/v1/sinks/retry", token=tokens["writer"]).problem == (403, "forbidden")
    assert service.post("/v1/reports", token=tokens["reader"]).problem == (403, "forbidden")
    assert service.get("/v1/token", token=tokens["writer"]).json == {"name": "ci", "roles": ["writer"]}


def test_unknown_paths_and_methods_are_problems(service):
    assert service.get("/v2/CANARY").problem == (404, "not_found")
    answer = service.get("/v1/reports")
    assert (answer.problem, answer.headers["allow"]) == ((405, "wrong_method"), "POST")


def test_the_first_start_makes_a_private_token_and_says_where(tmp_path):
    with ServiceProcess(tmp_path, env={"EVALSINKS_TOKEN": ""}) as service:
        path = service.state / "service.token"
        token = path.read_text().strip()
        assert service.url.startswith("http://127.0.0.1:")
        assert path.stat().st_mode & 0o777 == 0o600
        assert [line["file"] for line in service.log if "file" in line] == [str(path)]
        assert token not in service.child.output
        assert service.get("/v1/sinks").status == 401
        assert service.get("/v1/sinks", token=token).status == 200
    assert TokenStore([], service.state).identify(token).name == "admin"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[service]\nprot = 1", "service.prot"),
        ("[service]\nport = 70000", "service.port"),
        ("[service.limits]\nmax_body_bytes = 'CANARY'", "service.limits.max_body_bytes"),
        ("[service.queue]\nreplicas = 0", "service.queue.replicas"),
        ("service.tokens = [{name = 'a', roles = ['CANARY'], env = 'A'}]", "service.tokens[0].roles[0]"),
        ("service.tokens = [{name = 'a', roles = ['admin'], token = 'CANARY'}]", "service.tokens[0].token"),
        ("service.tokens = [{name = 'a', roles = ['admin'], env = 'CANARY'}]", "service.tokens[0].env"),
        ("service.tokens = [{name = 'a', roles = ['admin'], file = '/CANARY'}]", "service.tokens[0].file"),
        ("service.tokens = [{name = 'a', roles = ['admin']}]", "service.tokens[0]"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, named):
    (tmp_path / "evalsinks.toml").write_text(text)
    with pytest.raises(SettingsError) as raised:
        TokenStore(ServiceConfig.load(tmp_path / "evalsinks.toml").service.tokens, tmp_path)
    assert named in str(raised.value)
    assert "CANARY" not in str(raised.value)


def test_a_wrong_setting_or_a_busy_port_stops_the_start(tmp_path, service):
    for settings, said in [("[service]\nprot = 1", "unknown key: service.prot"), ("", "address already in use")]:
        other = ServiceProcess(tmp_path, "--port", str(service.port), settings=settings)
        result = subprocess.run(other.command, env=other.env, capture_output=True, text=True, check=False)
        assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
        assert said in result.stderr


def test_only_the_sealer_and_the_queue_can_restore_a_payload():
    root = Path(__file__).parents[2]
    sources = [*root.glob("sinks/**/*.py"), *root.glob("service/**/*.py")]
    naming = {path.name for path in sources if re.search(r"\bPacked\b", path.read_text())}
    assert naming == {"received.py", "intake.py", "codec.py"}
