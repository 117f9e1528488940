"""The page says when it has lost the broker, and finds it again."""

import signal

from pages import button, go, says
from playwright.sync_api import expect

import allotment


def test_a_restart_is_announced_and_then_resumed_with_no_gap(agent, client, broker, dashboard):
    before = client.request()
    go(dashboard, f"?allocation={before.id}")
    expect(button(dashboard, "Revoke")).to_be_enabled()
    broker.kill()
    expect(dashboard.locator("#lost")).to_contain_text("Lost the broker")
    expect(dashboard.locator("#link")).to_have_text("Disconnected")
    expect(dashboard.locator("#drawer").get_by_text("Lost the broker")).to_be_visible()
    expect(button(dashboard, "Revoke")).to_be_disabled()
    dashboard.keyboard.press("Escape")
    with dashboard.expect_response(
        lambda it: it.url.endswith("/Watch") and "ledger_id" in it.request.post_data
    ):
        broker.start()
    after = client.request()
    expect(dashboard.locator("#lost")).to_be_hidden()
    says(dashboard.locator("#summary"), "2allocations")
    dashboard.get_by_label("Kind of event").select_option("granted")
    expect(dashboard.locator("#event-list code")).to_have_text([after.id, before.id])


def test_a_broker_that_hangs_in_silence_is_noticed_and_leaves_a_gap_in_the_charts(agent, broker, dashboard):
    says(dashboard.locator(".chart").first, "0 of 4 granted")
    dashboard.wait_for_timeout(2000)
    broker.process.send_signal(signal.SIGSTOP)
    expect(dashboard.locator("#lost")).to_contain_text("it has stopped answering")
    broker.process.send_signal(signal.SIGCONT)
    expect(dashboard.locator("#link")).to_have_text("Live")
    # The line of what is granted lies at 0, just above the axis.
    dashboard.wait_for_function("""() => {
      const canvas = document.querySelector(".chart canvas");
      const { data } = canvas.getContext("2d").getImageData(0, canvas.height - 18, canvas.width, 1);
      const isBlue = (_, x) => +(data[4 * x + 3] > 0 && data[4 * x] < 100);
      const line = Array.from({ length: canvas.width }, isBlue);
      return /1{10}0{40,}1{10}/.test(line.join(""));
    }""")


def test_a_flood_is_followed_by_snapshots_until_it_ends(agent, client, broker, page):
    # An answer from far behind, whose coming would otherwise depend on the machine's speed.
    def flood(route):
        route.fulfill(body='{"nextSeq":"2","events":[{"seq":"1"}],"beat":{"lastSeq":"1000000"}}\n')

    page.route(lambda url: url.endswith("/Watch"), flood, times=1)
    held = client.request()
    page.goto(f"http://{broker.address}/#/allocations")
    expect(page.locator("#notice")).to_contain_text("snapshots")
    expect(page.locator("#allocation-list")).to_contain_text(held.id)
    expect(page.locator("#link")).to_have_text("Live")
    expect(page.locator("#notice")).to_be_hidden()


def test_another_ledger_replaces_all_that_was_shown(agent, client, broker, dashboard):
    old = client.request()
    expect(dashboard.locator("#event-list")).to_contain_text(old.id)
    says(dashboard.locator(".chart").first, "1 of 4 granted")
    broker.kill()
    expect(dashboard.locator("#lost")).to_be_visible()
    with dashboard.expect_request("**/GetHistory") as asked:
        broker.start(data="other")
    with allotment.Client(broker.address) as other:
        other.set_pool("licences", 3)
    expect(dashboard.locator("#event-list")).to_contain_text("licences")
    expect(dashboard.locator("main")).not_to_contain_text(old.id)
    # Asked for the points after the last one, it would join the two ledgers' in one chart.
    assert asked.value.post_data_json == {"after_unix_ms": 0}
