"""What a user does on the console's page."""

from playwright.sync_api import expect


def card(page, name="m"):
    return page.get_by_role("article", name=name, exact=True)


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def ask(page, text, max_tokens=None):
    if max_tokens:
        page.get_by_label("Max tokens").fill(str(max_tokens))
    page.locator("#prompt").fill(text)
    button(page, "Send").click()
    return page.locator(".answer").last


def wait_for_end(page, cause):
    expect(page.locator("#ending")).to_have_text(cause)
    expect(button(page, "Stop")).to_be_disabled()


def unlock(page, key):
    page.get_by_label("Key").fill(key)
    page.keyboard.press("Enter")


def register(server, name, folder):
    reply = server.client.post("/models", json={"url": str(folder), "model_name": name, "synchronous": False})
    assert reply.status_code == 202, reply.text
