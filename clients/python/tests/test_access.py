"""Tokens, certificates and sockets, against brokers that `allot init` has secured."""

import asyncio
import getpass
import logging

import pytest

import allotment
from allotment import pb
from harness import PATIENCE, allot, node, until

QUICK = {"first_contact_timeout": 0.1}
logged_out = pytest.mark.logged_out


def stranger(token):
    """A token of another cluster."""
    return token[:-32] + "0" * 32


@logged_out
async def test_tokens_alone_serve_an_agent_and_a_launcher_of_one_tenant(connect, broker):
    agent = connect(token=broker.token("n1", "--role", "agent"))
    ours, theirs = (connect(token=broker.token(it, "--role", "launcher", "--tenant", it)) for it in "ab")
    callers = await asyncio.gather(*(ours.caller() for _ in range(8)))
    assert {(it.name, it.rights.role, it.rights.tenant) for it in callers} == {
        ("token:a", pb.CALLER_ROLE_LAUNCHER, "a")
    }
    with pytest.raises(allotment.PermissionDenied):
        await agent.heartbeats(node("n2"))
    async with agent.heartbeats(node("n1")), ours.acquire() as lease:
        [outcome] = await ours.pipeline([{}])
        assert (lease.allocation.tenant, outcome.request.allocation.tenant) == ("a", "a")
        assert await theirs.allocations() == []
        with pytest.raises((allotment.PermissionDenied, allotment.UnknownAllocation)):
            await theirs.release(lease.id)
        with pytest.raises(allotment.PermissionDenied, match="for operators"):
            await ours.drain("n1")
        await broker.kill_and_start()
        await connect(**broker.access).revoke(lease.id)
        assert (await lease.wait(PATIENCE)).kind == allotment.NewsKind.REVOKED


@logged_out
async def test_a_certificate_serves_until_it_is_revoked(connect, broker, monkeypatch):
    files = broker.certificate("n1", "--role", "agent")
    given = connect(tls_cert=files / "client.pem", tls_ca=broker.tls_ca)
    assert (await given.caller()).name == "cert:n1"
    with monkeypatch.context() as patch:
        patch.setenv("ALLOT_CLIENT_CONFIG", str(files / "client.toml"))
        beats = await connect().heartbeats(node("n1"))
    broker.operate("cert", "revoke", "n1")
    with pytest.raises(allotment.Unauthenticated, match="revoked"):
        await beats.wait()


@logged_out
async def test_a_revoked_token_ends_its_watch_and_no_secret_shows(connect, broker, caplog):
    caplog.set_level(logging.DEBUG)
    token = broker.token("screen", "--role", "viewer")
    client = connect(token=token)
    async with client.watch() as watcher:
        broker.operate("token", "revoke", "screen")
        with pytest.raises(allotment.Unauthenticated, match="revoked") as caught:
            await watcher.next(PATIENCE)
    with pytest.raises(allotment.Unauthenticated):
        await client.status()
    connection = allotment.AsyncClient(token=token)._connection
    assert token.split("_")[1] not in f"{caplog.text} {caught.value!r} {vars(connection)}"


@logged_out
async def test_callers_without_credentials_are_told_so(connect, broker):
    for client, cause in [(connect(), "speaks TLS"), (connect(tls_ca=broker.tls_ca), "has none")]:
        with pytest.raises(allotment.Unauthenticated, match=cause):
            await client.status()


@logged_out
async def test_it_follows_allot_login_and_the_system_file(connect, broker, tmp_path, monkeypatch):
    files = broker.certificate("ci", "--role", "launcher")
    monkeypatch.delenv("ALLOT_BROKER")
    (tmp_path / "system").mkdir()
    shared = f'broker = "{broker.address}"\ntls_ca = "../keys/ca.crt"\n'
    (tmp_path / "system/client.toml").write_text(shared)
    assert (await connect(tls_cert=files / "client.pem").caller()).name == "cert:ci"
    allot("login", "--broker", broker.address, broker.token("me", "--role", "viewer"))
    assert (await connect().caller()).name == "token:me"
    assert (await connect(tls_cert=files / "client.pem").caller()).name == "cert:ci"


@logged_out
@pytest.mark.serve("--socket a%20é.sock")
async def test_a_socket_knows_the_user(connect):
    assert (await connect("unix:a%20é.sock").caller()).name == f"unix:{getpass.getuser()}"


@logged_out
async def test_the_system_authorities_serve_where_nothing_names_one(connect, broker, monkeypatch):
    unpinned = {"tls_cert": broker.certificate("ci", "--role", "viewer") / "client.pem", **QUICK}
    with pytest.raises(allotment.Untrusted, match="not from an authority"):
        await connect(**unpinned).caller()
    monkeypatch.setenv("SSL_CERT_FILE", broker.tls_ca)
    assert (await connect(**unpinned).caller()).name == "cert:ci"


@logged_out
async def test_a_broker_of_another_authority_or_name_is_not_trusted(connect, broker, tmp_path):
    allot("init", "--dir", tmp_path / "other", "--host", "localhost")
    token = broker.access["token"]
    for access in [{"token": stranger(token)}, {"token": token, "tls_ca": tmp_path / "other/ca.crt"}]:
        with pytest.raises(allotment.Untrusted, match="not from an authority"):
            await connect(**access, **QUICK).status()
    broker.kill()
    broker.address = broker.address.replace("127.0.0.1", "127.0.0.2")
    broker.spawn()

    async def refusal():
        with pytest.raises((allotment.Unreachable, allotment.Untrusted)) as caught:
            await connect(broker.address, token=token, **QUICK).status()
        return caught.type is allotment.Untrusted and str(caught.value)

    assert "other names" in await until(refusal)


@logged_out
async def test_showing_the_right_authority_gets_an_impostor_no_token(connect, broker, relay):
    with pytest.raises(allotment.Untrusted, match="does not speak TLS"):
        await connect(relay.address, **broker.access, **QUICK).status()
    assert ([name for name, _ in relay.calls], relay.tokens) == (["GetAuthority"], [])
    with pytest.raises(allotment.AllotmentError):
        await connect(f"http://{relay.address}", **broker.access).status()
    assert relay.tokens == [f"Bearer {broker.access['token']}"]


@pytest.mark.plain
async def test_a_plain_broker_is_not_taken_for_a_secured_one(connect):
    with pytest.raises(allotment.Untrusted, match="does not speak TLS"):
        await connect(token=f"allot_{'1' * 40}_{'2' * 32}", **QUICK).status()


@logged_out
async def test_dead_addresses_are_passed_over_before_the_authority_is_known(
    connect, broker, refusing, silent
):
    assert (await connect([refusing, broker.address], **broker.access).caller()).name == "token:operator"
    with pytest.raises(allotment.Unreachable, match="does not answer") as caught:
        await connect(silent, timeout=0.2, **broker.access).request()
    assert not caught.value.outcome_unknown


@pytest.mark.serve("--rate-limit 2")
async def test_a_caller_over_its_rate_backs_off_and_then_gives_up(connect, refusing, broker):
    client = connect([broker.address, refusing])
    assert len([await client.status() for _ in range(4)]) == 4
    hasty = connect(timeout=0.3)
    with pytest.raises(allotment.RateLimited, match="rate_limit"):
        for _ in range(50):
            await hasty.status()
