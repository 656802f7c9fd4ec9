"""A state folder on a network file system whose locks hold on one node only. Both are simulated."""

import errno
import fcntl
import os
import signal
import socket

import pytest

from evalsinks import BlockingRouter, load_result_blocking
from evalsinks.delivery import nodes
from evalsinks.testing import MemorySink, example_report
from tests.api.test_runs import NAMES
from tests.cli.conftest import cli  # noqa: F401
from tests.faults.children import child, messages
from tests.support.events import events_in, numbers
from tests.support.reports import sample
from tests.support.sinks import down


@pytest.fixture
def home(tmp_path, monkeypatch):
    """This process is the node `login`, on which no other node's lock shows."""
    state = tmp_path / "home dir" / "state"
    escaped = str(state.parent).replace(" ", "\\040")
    (tmp_path / "mounts").write_text(f"/dev/vda / ext4 rw 0 0\nfiler:/home {escaped} nfs4 rw,local_lock=all 0 0\n")
    monkeypatch.setenv("EVALSINKS_STATE_DIR", str(state))
    monkeypatch.setattr(nodes, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(socket, "gethostname", lambda: "login")
    return state


def work_on_another_node(tell, mounts, folder):
    nodes._MOUNTS, socket.gethostname = mounts, lambda: "compute-7"
    fcntl.flock = lambda *_: None
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    with BlockingRouter([folder, down()], drain_timeout=0) as router, router.run("r", **NAMES) as run:
        router.write_report(example_report("first"))
        run.add(sample("a"))
        router.emit({"event": "e", "n": 0})
        router.flush()
        tell("working")
        signal.sigwait([signal.SIGUSR1])
        tell(router.write_report(example_report("second")).receipt.durable)


def test_a_node_leaves_anothers_live_files_alone(home, tmp_path, cli):  # noqa: F811
    with child(work_on_another_node, nodes._MOUNTS, folder := tmp_path / "out") as (process, heard):
        assert next(messages(heard)) == "working"
        with BlockingRouter([folder, sink := MemorySink("scripted")]):
            pass
        refused = cli("outbox", "drain", "--node", "compute-7")
        assert (sink.payloads, refused.status, "within the last minute" in refused.err) == ([], 2, True)
        os.kill(process.pid, signal.SIGUSR1)
        assert next(messages(heard)) is True
        process.join()
    assert sorted(path.name for path in home.iterdir()) == ["nodes", "redaction.key"]


def test_a_dead_nodes_backlog_is_pointed_out_and_can_be_drained(home, tmp_path, cli, caplog):  # noqa: F811
    with child(work_on_another_node, nodes._MOUNTS, folder := tmp_path / "out") as (_, heard):
        assert next(messages(heard)) == "working"
    os.utime(home / "nodes" / "compute-7" / "alive", (0, 0))
    with BlockingRouter([folder]):
        pass
    assert ("nodes: compute-7" in caplog.text, "--node compute-7" in cli("outbox", "ls").out) == (True, True)
    cli("outbox", "drain", "--node", "compute-7")
    result = load_result_blocking(folder, "r")
    assert (result.status, len(result.report.samples), numbers(events_in(folder))) == ("interrupted", 1, [0])
    with BlockingRouter([sink := MemorySink("scripted")]):
        pass
    assert (sorted(sink.reports), cli("outbox", "ls", "--json").json["other_nodes"]) == (["first", "r"], [])


def test_an_outbox_from_before_nodes_were_kept_apart_can_be_drained(home, tmp_path, cli, monkeypatch):  # noqa: F811
    (folder := tmp_path / "out").touch()
    with monkeypatch.context() as patch:
        patch.setattr(nodes, "_MOUNTS", tmp_path / "missing")
        with BlockingRouter([folder], drain_timeout=0) as router:
            router.write_report(example_report())
    folder.unlink()
    assert cli("outbox", "drain", "--node", "unnamed").status == 0
    assert (folder / "example.json").exists()


def test_a_local_disk_is_one_node_whatever_the_machine_is_called(home, tmp_path, monkeypatch):
    assert (nodes.node_folder(tmp_path), nodes.node_folder(home)) == (tmp_path, home / "nodes" / "login")
    monkeypatch.setenv("EVALSINKS_NODE", "../pod 1")
    assert nodes.node_folder(tmp_path) == tmp_path / "nodes" / "_._pod_1"


def test_a_state_folder_without_locks_is_named_as_the_cause_and_left_clean(tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOSYS, "")

    monkeypatch.setattr(fcntl, "flock", flock)
    with BlockingRouter([tmp_path / "out"], state_dir=tmp_path / "state") as router:
        receipt = router.write_report(example_report()).wait(60)
    assert (receipt.ok, receipt.durable, "has no locks" in caplog.text) == (True, False, True)
    assert [path.name for path in tmp_path.glob("state/outbox/*/**/*") if path.is_file()] == ["sinks.json"]
