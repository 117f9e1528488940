"""The page on a broker with TLS and tokens."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

import allotment
from harness import BINARY, PATIENCE, address_of, reserve_port


class Secured:
    """Runs commands as the operator of a broker that `allot init` has set up."""

    def __init__(self, directory, address):
        self.address, self.processes = address, []
        self.env = {"HOME": str(directory), "ALLOT_BROKER": address}
        self.setup = self.run(f"init --dir {directory}/broker --host 127.0.0.1 --listen {address}")
        self.env["ALLOT_TOKEN"] = self.operator = self.setup["tokens"]["operator"]

    def run(self, arguments):
        return json.loads(subprocess.check_output([BINARY, *arguments.split(), "--json"], env=self.env))

    def spawn(self, arguments, until):
        command = [BINARY, *arguments.split()]
        self.processes.append(subprocess.Popen(command, env=self.env, stderr=subprocess.PIPE, text=True))
        assert any(until in line for line in self.processes[-1].stderr), f"{arguments} has exited"

    def token(self, name, rights):
        return self.run(f"token create {name} --role {rights}")["secret"]

    def grant(self, flags):
        return self.run(f"request {flags}")["allocation"]["id"]

    def sign_in(self, page, token):
        page.goto(f"https://{self.address}/")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")


@pytest.fixture
def secured(tmp_path):
    with reserve_port() as port:
        secured = Secured(tmp_path, address_of(port))
        try:
            secured.spawn(f"serve --config {secured.setup['config']} --data-dir {tmp_path}/data", "listening")
            secured.spawn(f"agent --name n1 --cpus 4 --gpus 0 --state-dir {tmp_path}/agent", "reporting")
            yield secured
        finally:
            for process in secured.processes:
                with process:
                    process.kill()


def test_a_token_signs_in_and_travels_only_in_a_header(secured, page):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    secured.sign_in(page, "wrong")
    expect(page.locator("#refused")).to_contain_text("token")
    secured.sign_in(page, secured.operator)
    expect(page.locator("#who")).to_have_text("token:operator · operator")
    expect(page.locator("#node-count")).to_have_text("1")
    page.locator("#map").press("Enter")
    page.get_by_role("button", name="Drain").click()
    expect(page.locator("#event-list").get_by_role("option").first).to_contain_text("node drained")
    expect(page.locator("#event-list").get_by_role("option").first).to_contain_text("by token:operator")
    assert not any(secured.operator in url for url in urls)
    assert page.context.storage_state() == {"cookies": [], "origins": []}

    page.keyboard.press("Escape")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert secured.operator not in page.evaluate("JSON.stringify(sessionStorage)")


def test_a_launcher_sees_its_own_tenant_and_the_load_of_all(secured, page):
    theirs = [secured.grant("--tenant other")]
    secured.sign_in(page, secured.token("lab", "launcher --tenant lab"))
    expect(page.locator("#link")).to_have_text("Live")
    theirs.append(secured.grant("--tenant other"))
    ours = secured.grant("--tenant lab")
    expect(page.locator("#who")).to_have_text("token:lab · launcher of lab")
    expect(page.locator("#allocation-list code")).to_have_text([ours])
    page.locator("#map").press("Home")
    expect(page.locator("#pointed")).to_contain_text("CPUs 75%")
    assert not any(id in page.content() for id in theirs)
    page.locator("#allocation-list").get_by_role("option").click()
    expect(page.locator("#facts")).to_contain_text("lab")
    expect(page.locator("#action")).to_be_hidden()


def test_a_launcher_sees_its_own_tenants_queue_and_cancels_only_its_users(secured, page):
    secured.grant("--cpus 4 --tenant other")
    with ThreadPoolExecutor() as threads, allotment.Client(secured.address, token=secured.operator) as client:
        client.set_quota("lab", cpus=4)
        waits = {
            user: threads.submit(client.request, tenant=tenant, user=user, wait=True)
            for tenant, user in [("other", "stranger"), ("lab", "colleague"), ("lab", "own")]
        }
        secured.sign_in(page, secured.token("wall", "viewer"))
        expect(page.locator("#queue-count")).to_have_text("3")
        page.locator("#queue-list").get_by_text("own", exact=True).click()
        expect(page.locator("#facts")).to_contain_text("lab/own")
        expect(page.locator("#action")).to_be_hidden()
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()

        secured.sign_in(page, secured.token("own", "launcher --tenant lab --user own"))
        expect(page.locator("#queue-count")).to_have_text("2")
        expect(page.locator("#tenant-list b")).to_have_text(["lab"])
        assert "stranger" not in page.content()
        page.locator("#queue-list").get_by_text("colleague").click()
        expect(page.locator("#facts")).to_contain_text("lab/colleague")
        expect(page.locator("#action")).to_be_hidden()
        page.keyboard.press("Escape")
        page.locator("#queue-list").get_by_text("own", exact=True).click()
        page.get_by_role("button", name="Cancel request").click()
        assert isinstance(waits["own"].exception(PATIENCE), allotment.Cancelled)


def test_a_viewer_may_only_ask_and_is_shut_out_when_its_token_is_revoked(secured, page):
    held = secured.grant("--tenant lab")
    secured.sign_in(page, secured.token("wall", "viewer"))
    expect(page.locator("#allocation-list")).to_contain_text(held)
    page.get_by_role("button", name="Check").click()
    page.locator("#answer").get_by_role("button", name="n1").click()
    expect(page.locator("#facts")).to_contain_text(held)
    expect(page.locator("#action")).to_be_hidden()
    secured.run("token revoke wall")
    # A call of the page's may be refused before its stream ends.
    expect(page.locator("#refused")).to_contain_text(re.compile("the stream has ended|unknown or revoked"))
    assert held not in page.content()


def test_a_token_that_may_not_read_is_told_why(secured, page):
    secured.sign_in(page, secured.token("n1", "agent"))
    expect(page.locator("#refused")).to_contain_text("is for viewers, launchers and operators")
