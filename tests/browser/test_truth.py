"""Actions do what their buttons said, and what the page shows is what the broker has."""

import pytest
from pages import QUIET, button, cards, go, rows, says
from playwright.sync_api import expect
from waiters import enqueue

from allotment import pb
from harness import node


def test_a_second_or_a_late_click_never_undoes_a_drain(agent, client, dashboard):
    go(dashboard, "?node=n1")
    drain, held_up = button(dashboard, "Drain").bounding_box(), []
    dashboard.route("**/Drain", held_up.append, times=1)
    with dashboard.expect_request("**/Drain"):
        button(dashboard, "Drain").dblclick()
    expect(button(dashboard, "Draining…")).to_be_disabled()
    held_up[0].abort()
    says(dashboard.locator("#actions"), "The broker did not answer")

    client.drain("n1", reason="by another operator")
    says(dashboard.locator("#facts"), "by another operator")
    expect(dashboard.locator("#actions")).not_to_contain_text("did not answer")
    calls = []
    dashboard.on("request", lambda request: calls.append(request.url.rpartition("/")[2]))
    dashboard.mouse.click(drain["x"] + drain["width"] / 2, drain["y"] + 5)
    with dashboard.expect_request("**/GetHistory"):
        pass
    assert "Undrain" not in calls
    assert client.node("n1").drained
    expect(dashboard.locator("#summary .chip")).to_have_text(["1 drained"])


def test_amounts_are_exact_and_a_node_lists_only_its_part_of_a_gang(client, dashboard):
    sharing = pb.GpuSharingConfig(gpu_sharing_strategy=1, max_shared_clients_per_gpu=4)
    client.heartbeats(node("a", cpu_cores=16, memory_gb=1024, gpus=cards(2), gpu_sharing=sharing))
    client.request(cpus=0.125, gpus=1, memory="1G")
    client.request(cpus=0.1, gpus=0.25, memory="2G")
    client.pipeline([{"cpus": 0.001}] * 42)
    client.heartbeats(node("b", cpu_cores=16))
    gang = client.request(processes=20, processes_per_node=10)
    go(dashboard, "?node=a")
    facts, has = dashboard.locator("#facts"), client.node("a")
    assert has.capacity.cpu_millis - has.available.cpu_millis == 10_267
    says(facts, "10.267 of 16 granted", "3 GiB of 1 TiB granted", "1.25 of 2 granted", "45 allocations")
    expect(facts.locator("table").last.locator("tbody tr")).to_have_count(45)
    expect(facts.locator("tr", has_text=gang.id).locator("td").nth(2)).to_have_text("10")
    says(dashboard.locator("#charts"), "20.267 of 32 granted", "3 of 1,040 GiB granted", "1.25 of 2 granted")
    go(dashboard, "?events=granted b")
    expect(rows(dashboard, "Events").first).to_contain_text(gang.id)


def test_an_allocation_is_found_long_after_it_has_ended(agent, broker, client, page):
    old = client.request(cpus=4, tags={"run": "needle"})
    [waiting] = enqueue(broker.address, [{}])
    client.revoke(old.id, reason="it was in the way", force=True)
    client.pipeline([{"cpus": 0.01}] * 250)
    page.goto(f"http://{broker.address}/#/?request={waiting}")
    says(page.locator("#facts"), "It has started, as allocation")
    go(page, "history?of=allocations&q=forced needle")
    says(rows(page, "Past allocations"), old.id, "forced")
    rows(page, "Past allocations").click()
    [ending] = [it for it in client.watch(from_seq=1, follow=False) if it.end_reason == pb.END_REASON_FORCED]
    clock = page.evaluate("at => new Date(at).toTimeString().slice(0, 8)", ending.unix_ms)
    says(page.locator("#facts dl"), f"{clock}, after", f"forced, by {ending.actor}")


@pytest.mark.serve("--suspect-after 1h --sample-period 1s")
def test_an_alert_is_shown_when_it_clears_and_idle_work_is_found(client, dashboard):
    [card], [broken] = cards(1), cards(1)
    broken.unhealthy = True
    agent = client.heartbeats(node(gpus=[card]))
    client.request(gpus=1)
    for state, title in [(broken, "alerted"), (card, "alert cleared")]:
        agent.update(node(gpus=[state]))
        says(dashboard.locator("#event-list"), title)
    expect(rows(dashboard, "Events").filter(has_text="alerted")).to_have_count(1)

    idle = client.request()
    go(dashboard, "allocations?q=idle")
    for _ in range(60):
        client.push_samples(idle.id, [QUIET])
        dashboard.wait_for_timeout(500)
        if rows(dashboard, "Allocations").count():
            break
    says(rows(dashboard, "Allocations"), idle.id, "idle ")


def test_nodes_are_in_natural_order_and_keep_what_tells_them_apart(client, broker, page):
    names = [f"node-{number}.compute.cluster.example.org" for number in (10, 2, 1)]
    client.heartbeats(*[node(name) for name in names])
    client.heartbeats(*[node(f"{letter}-with-one-and-the-same-long-end", gpus=cards(1)) for letter in "ab"])
    page.add_init_script("""
      const { fillText } = CanvasRenderingContext2D.prototype;
      window.drawn = new Set();
      CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
        if (this.canvas.closest("#map")) drawn.add(text);
        fillText.call(this, text, ...rest);
      };""")
    page.goto(f"http://{broker.address}/")
    expect(page.locator("#node-count")).to_have_text("5")
    labels = [text for text in page.evaluate("[...drawn]") if "·" not in text]
    assert labels == ["a…", "b…", "node-1", "node-2", "node-10"]


def test_a_phone_shows_every_page_within_its_width(runner, broker, client, dashboard):
    dashboard.set_viewport_size({"width": 360, "height": 740})
    held = client.request(cpus=4, tenant="a-tenant-with-a-long-name", walltime="1h")
    job = client.submit_job(["true"], array=range(10)).id
    reason = rows(dashboard, "Queue").first.get_by_text("for resources")
    assert reason.bounding_box()["x"] + reason.bounding_box()["width"] <= 360
    # No word is on two lines, and nothing needs scrolling sideways.
    faults = r"""() => {
      const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
      const [range, faults] = [new Range(), document.documentElement.scrollWidth > 360 ? ["too wide"] : []];
      while (texts.nextNode()) {
        for (const { 0: word, index } of texts.currentNode.data.matchAll(/\b\w{1,20}\b/g)) {
          range.setStart(texts.currentNode, index);
          range.setEnd(texts.currentNode, index + word.length);
          if (new Set([...range.getClientRects()].map(({ top }) => top)).size > 1) faults.push(word);
        }
      }
      return faults;
    }"""
    for address, place, text in [
        ("?node=n1", "#facts", held.id),
        (f"allocations?allocation={held.id}", "#facts", "History"),
        ("jobs", "#live-jobs", "10 pending"),
        (f"jobs/{job}", "#job-facts", "for resources, at place 1 in the queue, and starts in"),
        ("timeline", "#timeline-rows", "n1"),
        ("history?of=events", "#past-events", held.id),
        ("usage", "#account-list", "a-tenant"),
    ]:
        go(dashboard, address)
        says(dashboard.locator(place), text)
        assert dashboard.evaluate(faults) == [], address
