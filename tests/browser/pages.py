"""What the tests do on a page."""

from playwright.sync_api import expect

from allotment import pb

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = pb.Sample(cpu_millis=0, read_bytes_per_second=0, write_bytes_per_second=0, io_wait_permille=0)


def go(page, address):
    """As a link does, without a reload."""
    page.evaluate("address => location.hash = '#/' + address", address)


def rows(page, name):
    return page.get_by_role("listbox", name=name, exact=True).get_by_role("option")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def confirm(page, name):
    button(page, name).click()
    page.locator("#confirm-yes").click()


def cards(count, model="A100"):
    return [pb.GpuDevice(id=f"g{index}", index=index, model=model) for index in range(count)]


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def ask(page, **fields):
    for name, text in fields.items():
        page.locator(f"#fit [name={name}]").fill(text)
    page.keyboard.press("Enter")
    return page.locator("#answer")


def says(where, *texts):
    for text in texts:
        expect(where).to_contain_text(text)


def shows(where, *kinds):
    says(where, *(kind + MARKUP for kind in kinds))


def picture(page, canvas):
    return page.locator(canvas).first.evaluate("canvas => canvas.toDataURL()")


def expect_redrawn(page, canvas, before):
    changed = "([canvas, before]) => document.querySelector(canvas).toDataURL() != before"
    page.wait_for_function(changed, arg=[canvas, before])
