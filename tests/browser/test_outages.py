"""The page says when it has lost the broker, and finds it again."""

import signal

from playwright.sync_api import expect

import allotment


def test_a_restart_is_announced_and_then_resumed_with_no_gap(agent, client, broker, dashboard):
    before = client.request()
    expect(dashboard.locator("#allocation-list")).to_contain_text(before.id)
    broker.kill()
    expect(dashboard.locator("#lost")).to_contain_text("Lost the broker")
    expect(dashboard.locator("#link")).to_have_text("Disconnected")
    with dashboard.expect_response(
        lambda it: it.url.endswith("/Watch") and "ledger_id" in it.request.post_data
    ):
        broker.start()
    after = client.request()
    expect(dashboard.locator("#lost")).to_be_hidden()
    expect(dashboard.locator("#allocation-count")).to_have_text("2")
    dashboard.get_by_label("Kind of event").select_option("granted")
    expect(dashboard.locator("#event-list code")).to_have_text([after.id, before.id])


def test_a_broker_that_hangs_in_silence_is_noticed(broker, dashboard):
    broker.process.send_signal(signal.SIGSTOP)
    expect(dashboard.locator("#lost")).to_contain_text("it has stopped answering")
    broker.process.send_signal(signal.SIGCONT)
    expect(dashboard.locator("#link")).to_have_text("Live")


def test_a_flood_is_followed_by_snapshots_until_it_ends(agent, client, broker, page):
    # An answer from far behind, whose coming would otherwise depend on the machine's speed.
    def flood(route):
        route.fulfill(body='{"nextSeq":"2","events":[{"seq":"1"}],"beat":{"lastSeq":"1000000"}}\n')

    page.route(lambda url: url.endswith("/Watch"), flood, times=1)
    held = client.request()
    page.goto(f"http://{broker.address}/")
    expect(page.locator("#notice")).to_contain_text("snapshots")
    expect(page.locator("#allocation-list")).to_contain_text(held.id)
    expect(page.locator("#link")).to_have_text("Live")
    expect(page.locator("#notice")).to_be_hidden()


def test_another_ledger_replaces_all_that_was_shown(agent, client, broker, dashboard):
    old = client.request()
    expect(dashboard.locator("#event-list")).to_contain_text(old.id)
    broker.kill()
    broker.start(data="other")
    with allotment.Client(broker.address) as other:
        other.set_pool("licences", 3)
    expect(dashboard.locator("#event-list")).to_contain_text("licences")
    expect(dashboard.locator("main")).not_to_contain_text(old.id)
