"""A browser, and a broker for it to look at."""

import pytest
from chrome import launch
from playwright.sync_api import expect, sync_playwright
from waiters import PATIENT

import allotment
from harness import PATIENCE, Broker, Runner, node, reserve_port

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser):
    """It fails the test if a script throws, the page's policy is broken, or another host is called."""
    # The certificate of `allot init` leads to an authority that the browser has not been given.
    context = browser.new_context(viewport={"width": 1440, "height": 1250}, ignore_https_errors=True)
    page, faults = context.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: "://127.0.0.1:" in request.url or faults.append(request.url))
    yield page
    context.close()
    assert faults == []


@pytest.fixture
def broker(request, tmp_path):
    marker = request.node.get_closest_marker("serve")
    flags = marker.args[0].split() if marker else ["--suspect-after", "1h"]
    (tmp_path / "allot.toml").write_text(PATIENT)
    with reserve_port() as port:
        broker = Broker(tmp_path, port, [*flags, "--config", tmp_path / "allot.toml"])
        try:
            broker.start()
            yield broker
        finally:
            broker.kill()


@pytest.fixture
def client(broker):
    with allotment.Client(broker.address) as client:
        yield client


@pytest.fixture
def agent(client):
    """Keeps up n1, with 4 CPUs and 16 GiB."""
    return client.heartbeats(node())


@pytest.fixture
def runner(broker, monkeypatch, tmp_path):
    """A real agent, which runs jobs. They start in the test's directory."""
    monkeypatch.setenv("ALLOT_BROKER", broker.address)
    monkeypatch.chdir(tmp_path)
    runner = Runner(broker)
    try:
        runner.start()
        yield runner
    finally:
        runner.kill()


@pytest.fixture
def dashboard(page, broker):
    page.goto(f"http://{broker.address}/")
    expect(page.locator("main")).to_be_visible()
    # Only a reload would lose it.
    page.evaluate("window.loadedOnce = true")
    yield page
    assert page.evaluate("window.loadedOnce")
