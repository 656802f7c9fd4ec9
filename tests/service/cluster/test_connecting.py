import base64
import binascii
import json
import os
import secrets
import subprocess

import nkeys
import pytest
import trustme
from nats.aio.client import Client, ServerVersion

from evalsinks import SettingsError
from evalsinks.testing import example_report, sealed
from evalsinks_service.queues.jetstream.queue import open_queue
from evalsinks_service.settings import QueueSettings
from tests.support.nats import needs_nats, single_server
from tests.support.servers import HOST, free_port, write_certificates
from tests.support.service import ServiceProcess


async def publish(**settings):
    defaults = {"replicas": 1, "max_bytes": 1 << 20}
    async with open_queue(QueueSettings(**defaults | settings), {"memory": {"report"}}) as queue:
        assert await queue.receipt(await queue.submit(sealed(example_report(samples=400))), 0)


@needs_nats
async def test_mutual_tls_a_token_and_a_low_message_limit(tmp_path, monkeypatch):
    authority, clients, token = write_certificates(tmp_path), trustme.CA(), f"t{secrets.token_hex(16)}"
    clients.cert_pem.write_to_path(tmp_path / "clients.pem")
    clients.issue_cert("worker").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    files = f'cert_file: "{tmp_path}/public.crt", key_file: "{tmp_path}/private.key", ca_file: "{tmp_path}/clients.pem"'
    server, port = single_server(
        tmp_path, f"tls {{ {files}, verify: true }}\nauthorization {{ token: {token} }}\nmax_payload: 16384"
    )
    good = {
        "url": f"tls://{HOST}:{port}",
        "certificate": str(authority),
        "client_certificate": f"{tmp_path}/client.pem",
    }
    try:
        monkeypatch.setenv("EVALSINKS_QUEUE_TOKEN", "not the token")
        with pytest.raises(SettingsError, match="refused the credentials"):
            await publish(**good)
        monkeypatch.setenv("EVALSINKS_QUEUE_TOKEN", token)
        with pytest.raises(SettingsError, match="TLS handshake"):
            await publish(**good | {"certificate": None})
        with pytest.raises(SettingsError, match="replicas = 1"):
            await publish(**good, replicas=3)
        await publish(**good)
    finally:
        server.stop()


@needs_nats
async def test_a_server_that_does_not_sync_its_raft_log_is_refused(tmp_path, monkeypatch):
    server, port = single_server(tmp_path, "")
    try:
        for version in ("2.9.25", "2.10.0", "2.10.22"):
            monkeypatch.setattr(Client, "connected_server_version", ServerVersion(version))
            with pytest.raises(SettingsError, match=r"2\.10\.23 or later"):
                await publish(url=f"nats://{HOST}:{port}")
        for version in ("2.10.23", "2.11.0", "3.0.0"):
            monkeypatch.setattr(Client, "connected_server_version", ServerVersion(version))
            await publish(url=f"nats://{HOST}:{port}")
    finally:
        server.stop()


def new_keys(prefix):
    raw = bytes([nkeys.PREFIX_BYTE_SEED | prefix >> 5, (prefix & 31) << 3]) + os.urandom(32)
    return nkeys.from_seed(
        bytearray(base64.b32encode(raw + binascii.crc_hqx(raw, 0).to_bytes(2, "little")).rstrip(b"="))
    )


def jwt(issuer, subject, **claims):
    def spelled(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": {"version": 2, **claims}}
    signed = b".".join(spelled(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return (signed + b"." + spelled(issuer.sign(signed))).decode()


@needs_nats
async def test_a_credentials_file(tmp_path):
    kinds = (nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER)
    operator, system, account, user = map(new_keys, kinds)
    free = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = free | dict.fromkeys(["conn", "disk_storage", "streams", "consumer"], -1)
    accounts = {
        system.public_key.decode(): jwt(operator, system, type="account"),
        account.public_key.decode(): jwt(operator, account, type="account", limits=limits),
    }
    (tmp_path / "user.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{jwt(account, user, type='user', **free)}\n------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    trust = f'operator: "{jwt(operator, operator, type="operator")}"\nsystem_account: {system.public_key.decode()}'
    server, port = single_server(tmp_path, f"{trust}\nresolver: MEMORY\nresolver_preload: {json.dumps(accounts)}")
    try:
        with pytest.raises(SettingsError, match="refused the credentials"):
            await publish(url=f"nats://{HOST}:{port}")
        await publish(url=f"nats://{HOST}:{port}", credentials_file=f"{tmp_path}/user.creds")
    finally:
        server.stop()


@pytest.mark.parametrize("url", [f"nats://me:CANARY@{HOST}", f"http://{HOST}/CANARY", f"nats://{HOST}:CANARY"])
async def test_a_bad_url_is_refused_without_an_echo(url):
    with pytest.raises(SettingsError) as raised:
        await publish(url=url)
    assert "CANARY" not in str(raised.value)


async def test_a_queue_out_of_reach_is_named_at_once_and_once(monkeypatch, caplog):
    monkeypatch.setattr("evalsinks_service.queues.jetstream.connection._START_SECONDS", 1)
    with pytest.raises(SettingsError, match="cannot be reached"):
        await publish(url=(url := f"nats://{HOST}:{free_port()}"))
    assert [record.evalsinks["servers"] for record in caplog.records] == [[url]]


def test_replicas_need_a_shared_key(tmp_path):
    service = ServiceProcess(tmp_path, "--queue", f"nats://{HOST}:1")
    result = subprocess.run(service.command, env=service.env, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "EVALSINKS_REDACTION_KEY" in result.stderr
