"""The page on a broker with TLS and tokens."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from pages import button, confirm, go, rows, says
from playwright.sync_api import expect

import allotment
from harness import BINARY, PATIENCE, USER, address_of, reserve_port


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

    def sign_in(self, page, token, address=""):
        page.goto(f"https://{self.address}/{address}")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")


@pytest.fixture
def secured(tmp_path):
    with reserve_port() as port:
        secured = Secured(tmp_path, address_of(port))
        try:
            secured.spawn(f"serve --config {secured.setup['config']} --data-dir {tmp_path}/data", "listening")
            flags = "--name n1 --cpus 4 --gpus 0 --run-jobs --allow-root-jobs --confine off"
            secured.spawn(f"agent {flags} --state-dir {tmp_path}/agent", "reporting")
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
    button(page, "Drain").click()
    expect(button(page, "Undrain")).to_be_enabled()
    page.keyboard.press("Escape")
    expect(page.locator("#event-list").get_by_role("option").first).to_contain_text("node drained")
    expect(page.locator("#event-list").get_by_role("option").first).to_contain_text("by token:operator")
    assert not any(secured.operator in url for url in urls)
    assert page.context.storage_state() == {"cookies": [], "origins": []}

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
    page.locator("#map").press("Home")
    expect(page.locator("#pointed")).to_contain_text("CPUs 75%")
    go(page, "timeline")
    expect(page.locator(".bar.others")).to_have_attribute("title", "2 CPUs held by other tenants")
    for address, place in [("history?of=events", "#past-events"), ("allocations", "#allocation-list")]:
        go(page, address)
        says(page.locator(place), ours)
    assert not any(id in page.content() for id in theirs)
    go(page, f"allocations?allocation={theirs[0]}")
    says(page.locator("#facts"), "as far as you may see")
    page.go_back()
    page.locator("#allocation-list").get_by_role("option").click()
    expect(page.locator("#facts")).to_contain_text("lab")
    expect(page.locator("#act")).to_be_hidden()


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
        expect(page.locator("#act")).to_be_hidden()
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()

        secured.sign_in(page, secured.token("own", "launcher --tenant lab --user own"))
        expect(page.locator("#queue-count")).to_have_text("2")
        go(page, "usage")
        expect(page.locator("#tenant-list b")).to_have_text(["lab"])
        page.go_back()
        assert "stranger" not in page.content()
        page.locator("#queue-list").get_by_text("colleague").click()
        expect(page.locator("#facts")).to_contain_text("lab/colleague")
        expect(page.locator("#act")).to_be_hidden()
        page.keyboard.press("Escape")
        page.locator("#queue-list").get_by_text("own", exact=True).click()
        confirm(page, "Cancel request")
        assert isinstance(waits["own"].exception(PATIENCE), allotment.Cancelled)


def test_a_viewer_may_only_ask_and_is_shut_out_when_its_token_is_revoked(secured, page):
    held = secured.grant("--tenant lab")
    secured.sign_in(page, secured.token("wall", "viewer"))
    page.get_by_role("button", name="Check").click()
    page.locator("#answer").get_by_role("link", name="n1").click()
    expect(page.locator("#facts")).to_contain_text(held)
    expect(page.locator("#act")).to_be_hidden()
    secured.run("token revoke wall")
    # A call of the page's may be refused before its stream ends.
    expect(page.locator("#refused")).to_contain_text(re.compile("the stream has ended|unknown or revoked"))
    assert held not in page.content()


def test_a_shared_link_to_a_job_shows_its_command_and_log_only_to_its_user(secured, page):
    own = secured.token("own", f"launcher --tenant lab --user {USER}")
    with allotment.Client(secured.address, token=own) as client:
        job = client.submit_job(["sh", "-c", "echo secret$((6 * 7)); exit 1"], name="report").id
        client.wait_for_job(job)
    secured.sign_in(
        page, secured.token("colleague", "launcher --tenant lab --user colleague"), f"#/jobs/{job}"
    )
    says(page.locator("#job-page"), "report", "exit status 1")
    expect(page.locator("#log-private")).to_be_visible()
    expect(page.locator("#job-page").get_by_role("button")).to_have_count(0)
    assert "secret" not in page.content()
    go(page, "jobs")
    says(page.locator("#ended-jobs"), "No job has ended")
    page.get_by_label("Whose jobs").select_option("all")
    rows(page, "Jobs that have ended").click()

    button(page, "Sign out").click()
    page.get_by_label("Token").fill(own)
    page.keyboard.press("Enter")
    expect(page.locator("#log")).to_have_text("secret42")
    expect(button(page, "Retry")).to_be_enabled()


def test_a_token_that_may_not_read_is_told_why(secured, page):
    secured.sign_in(page, secured.token("n1", "agent"))
    expect(page.locator("#refused")).to_contain_text("is for viewers, launchers and operators")
