"""What the page shows and does, on a broker that asks for no credentials."""

import re

import pytest
from pages import (
    MARKUP,
    QUIET,
    ask,
    button,
    cards,
    confirm,
    expect_redrawn,
    go,
    picture,
    press,
    rows,
    says,
    shows,
)
from playwright.sync_api import expect

from allotment import pb
from harness import GIB, node


def test_a_grant_and_its_release_show_without_a_reload(agent, client, dashboard):
    empty = picture(dashboard, "#map canvas")
    held = client.request(cpus=3, memory="8G", tenant="lab", user="ada", ttl="5m")
    expect(rows(dashboard, "Events").first).to_contain_text(f"granted {held.id}")
    expect_redrawn(dashboard, "#map canvas", empty)
    dashboard.get_by_role("link", name="1 allocation").click()
    row = rows(dashboard, "Allocations")
    says(row, held.id, "lab", "ada", "n1", "lease 5m", "? of 8 GiB")

    client.push_samples(held.id, [pb.Sample(cpu_millis=1500, memory_bytes=2 * GIB)])
    says(row, "1.5 of 3", "2 of 8 GiB")
    dashboard.go_back()
    says(dashboard.locator(".chart").first, "3 of 4 granted", "38% used")

    dashboard.go_forward()
    client.release(held.id)
    expect(dashboard.locator("#allocation-list")).to_have_text("Nothing is granted.")


def test_an_address_holds_the_page_its_filters_and_the_drawer(agent, client, broker, page):
    wanted, _ = client.request(tenant="lab"), client.request(tenant="art")
    page.goto(f"http://{broker.address}/")
    page.get_by_role("navigation").get_by_text("Allocations").click()
    page.get_by_label("Filter allocations").press_sequentially("lab")
    rows(page, "Allocations").click()
    page.locator("#facts").get_by_role("link", name="n1").click()
    expect(page.locator("#drawer-title")).to_have_text("n1")
    page.go_back()
    page.reload()
    expect(page).to_have_title(f"Allocation {wanted.id} · Allocations · Allotment")
    page.go_back()
    expect(page.locator("#drawer")).to_be_hidden()
    expect(page.get_by_label("Filter allocations")).to_have_value("lab")
    expect(rows(page, "Allocations")).to_contain_text([wanted.id])
    page.go_back()
    expect(page.locator("#map")).to_be_visible()
    for address, answer in [
        ("nowhere", "no such page"),
        ("jobs/7", "no job 7"),
        ("?node=n9", "no such node"),
    ]:
        go(page, address)
        expect(page.get_by_text(answer)).to_be_visible()


def test_a_nodes_totals_follow_a_snapshot_and_the_events_after_it(client, broker, page):
    sharing = pb.GpuSharingConfig(gpu_sharing_strategy=1, max_shared_clients_per_gpu=4)
    client.heartbeats(node(gpus=cards(2), gpu_sharing=sharing))
    early = client.request(cpus=1, memory="4G", gpus=1)
    page.goto(f"http://{broker.address}/")
    expect(page.locator("#node-count")).to_have_text("1")
    page.locator("#map").press("Home")
    expect(page.locator("#pointed")).to_have_text("n1: ready, CPUs 25%, Memory 25%, GPUs 50%")
    late = client.request(cpus=1, gpus=0.5)
    client.resize(late, cpus=2)
    expect(page.locator("#pointed")).to_have_text("n1: ready, CPUs 75%, Memory 25%, GPUs 75%")
    client.release(early.id)
    expect(page.locator("#pointed")).to_have_text("n1: ready, CPUs 50%, Memory 0%, GPUs 25%")


def test_markup_stays_text_everywhere(client, dashboard):
    name = f"node{MARKUP}"
    client.heartbeats(node(name, labels={f"key{MARKUP}": f"value{MARKUP}"}, gpus=cards(1, f"model{MARKUP}")))
    client.set_pool(f"pool{MARKUP}", 1)
    rule = {"rule_configuration_name": f"rule{MARKUP}", "rule_parameters": {"rule_to_invoke": "OverUse"}}
    owner = {"tenant": f"tenant{MARKUP}", "user": f"user{MARKUP}", "tags": {"job": f"tag{MARKUP}"}}
    held = client.request(gpus=1, profiler_rules=[rule], **owner)
    client.revoke(held.id, reason=f"revoked{MARKUP}")
    client.drain(name, reason=f"drained{MARKUP}")

    shows(dashboard.locator("#event-list"), "node", "pool", "revoked", "drained")
    shows(dashboard.locator("#summary"), "pool")
    dashboard.get_by_label("Group nodes").select_option(f"key{MARKUP}")
    dashboard.get_by_role("button", name="Check").click()
    shows(dashboard.locator("#answer"), "node")
    for address, place, kinds in [
        ("timeline", "#timeline-rows", ["node"]),
        ("usage", "#account-list", ["tenant", "user"]),
        ("history?of=events", "#past-events", ["tenant", "node", "revoked", "drained"]),
        ("allocations", "#allocation-list", ["tenant", "user", "tag", "node"]),
    ]:
        go(dashboard, address)
        shows(dashboard.locator(place), *kinds)
    rows(dashboard, "Allocations").click()
    shows(dashboard.locator("#facts"), "tenant", "user", "tag", "rule", "revoked")
    report = dashboard.frame_locator("#report").locator("body")
    shows(report, "rule", "user")
    dashboard.locator("#facts").get_by_role("link", name=name).click()
    shows(dashboard.locator("#drawer"), "node", "key", "value", "model", "drained")
    expect(dashboard.locator("img[src=x]")).to_have_count(0)
    expect(report.locator("img")).to_have_count(0)


def test_the_keyboard_alone_drains_and_revokes(client, dashboard):
    client.heartbeats(*[node(f"n{number:02}") for number in range(25)])
    held = client.request(selector="name=n03")
    expect(dashboard.locator("#node-count")).to_have_text("25")
    dashboard.get_by_label("Size of nodes").focus()
    press(dashboard, "Tab", "ArrowDown", "ArrowRight")
    expect(dashboard.locator("#pointed")).to_contain_text("n11: ready")
    press(dashboard, "Enter", "Tab")
    dashboard.keyboard.type("bad fan")
    press(dashboard, "Tab", "Enter", "Enter")
    expect(button(dashboard, "Undrain")).to_be_enabled()
    expect(button(dashboard, "Drain")).to_be_focused()
    assert client.node("n11").drain_reason == "bad fan"
    button(dashboard, "Undrain").press("Enter")
    expect(button(dashboard, "Drain")).to_be_enabled()
    assert not client.node("n11").drained
    press(dashboard, "Escape")
    expect(dashboard.locator("#map")).to_be_focused()

    go(dashboard, "allocations")
    dashboard.get_by_label("Allocations to show").focus()
    press(dashboard, "Tab", "ArrowDown", "Enter")
    dashboard.get_by_label("Reason").press_sequentially("needed elsewhere\n")
    press(dashboard, "Tab", "Tab", "Enter")
    expect(dashboard.locator("#confirm")).to_contain_text(f"Revoke {held.id}?")
    assert [one.revoked for one in client.allocations()] == [False]
    press(dashboard, "Tab", "Enter")
    expect(dashboard.locator("#facts")).to_contain_text("needed elsewhere")
    assert [one.revoked for one in client.allocations()] == [True]
    dashboard.get_by_label("Free it at once").press("Space")
    confirm(dashboard, "Revoke")
    expect(dashboard.locator("#facts")).to_contain_text("ended: forced")


def test_the_form_says_where_a_request_fits_or_why_not_and_keeps_that_true(agent, client, dashboard):
    answer = ask(dashboard, cpus="3")
    expect(answer).to_contain_text("It fits, on 1 node")
    client.request(cpus=2)
    expect(answer).to_contain_text("It does not fit now")
    expect(answer.locator("td")).to_have_text(["CPUs", "1 of 1", "3", "2"])
    dashboard.locator("#fit [name=memory]").fill("1T")
    assert "fit" not in answer.inner_text()
    expect(ask(dashboard)).to_contain_text("It would never fit")
    expect(ask(dashboard, memory="100m")).to_contain_text("Memory is invalid: it could mean")
    expect(ask(dashboard, memory="", select="a and")).to_have_text(re.compile("^Labels "))
    expect(dashboard.locator("#fit [aria-invalid]")).to_have_attribute("name", "select")
    examples = "inputs => Object.fromEntries(inputs.map(it => [it.name, it.placeholder]))"
    expect(ask(dashboard, **dashboard.locator("#fit input").evaluate_all(examples))).to_contain_text(
        "never fit"
    )
    assert len(list(client.allocations())) == 1


def test_a_finding_flags_its_allocation_and_its_report_outlasts_it(agent, client, dashboard):
    client.request(cpus=1)
    rule = {"rule_configuration_name": "IdleAllocation", "rule_parameters": {"patience": 3}}
    idle = client.request(cpus=2, profiler_rules=[rule])
    dashboard.get_by_label("Theme").select_option("dark")
    client.push_samples(idle.id, [QUIET])
    go(dashboard, f"allocations?view=flagged&allocation={idle.id}")
    report = dashboard.frame_locator("#report")
    report.get_by_role("heading", level=1).filter(has_text="No issues so far").click()
    expect(report.locator("body")).to_have_css("background-color", "rgb(16, 20, 27)")
    client.push_samples(idle.id, [QUIET] * 4)
    expect(report.get_by_role("heading", level=1)).to_have_text("1 issue found")
    expect(dashboard.locator("#allocation-count")).to_have_text("1 of 2")
    expect(dashboard.locator("#allocation-list")).to_contain_text("IdleAllocation")

    client.release(idle.id)
    go(dashboard, "?events=idle")
    dashboard.get_by_label("Kind of event").select_option("trouble")
    expect(rows(dashboard, "Events").first).to_contain_text(f"issues found {idle.id}")
    rows(dashboard, "Events").first.click()
    expect(dashboard.locator("#facts")).to_contain_text("ended")
    expect(report.get_by_role("heading", level=1)).to_have_text("1 issue found")


def test_a_large_cluster_is_searched_and_only_what_is_in_view_is_built(client, dashboard):
    for rack in range(5):
        client.heartbeats(*[node(f"r{rack}-{at:04}", labels={"rack": f"r{rack}"}) for at in range(2000)])
    ids = [client.request(tags={"job": f"job-{number}."}).id for number in range(100)]
    expect(dashboard.locator("#node-count")).to_have_text("10,000")
    dashboard.get_by_label("Filter events").fill("granted job-99.")
    expect(rows(dashboard, "Events")).to_have_count(1)
    dashboard.get_by_label("Filter nodes").fill("rack=r3")
    expect(dashboard.locator("#node-count")).to_have_text("2,000 of 10,000")
    dashboard.locator("#map").press("End")
    expect(dashboard.locator("#pointed")).to_contain_text("r3-1999")
    go(dashboard, "allocations")
    expect(dashboard.locator("#allocation-count")).to_have_text("100")
    dashboard.locator("#allocation-list").press("End")
    expect(rows(dashboard, "Allocations").last).to_contain_text(ids[-1])
    dashboard.get_by_label("Filter allocations").fill("JOB-42.")
    expect(rows(dashboard, "Allocations")).to_contain_text([ids[42]])
    go(dashboard, "timeline")
    dashboard.locator("#timeline-rows").press("End")
    expect(dashboard.locator("#timeline-rows")).to_contain_text("r4-1999")
    assert dashboard.locator("*").count() < 1500


@pytest.mark.serve("--suspect-after 1s")
def test_a_silent_node_is_shown_as_such(agent, dashboard):
    agent.close()
    expect(dashboard.locator("#summary")).to_contain_text("1 suspect")


def test_the_theme_follows_the_system_until_one_is_chosen(agent, dashboard):
    light, dark = "rgb(242, 244, 248)", "rgb(12, 16, 23)"
    body = dashboard.locator("body")
    expect(body).to_have_css("background-color", light)
    expect(dashboard.locator("#node-count")).to_have_text("1")
    before = picture(dashboard, "#map canvas")
    dashboard.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    expect_redrawn(dashboard, "#map canvas", before)
    dashboard.get_by_label("Theme").select_option("light")
    expect(body).to_have_css("background-color", light)
