"""The page in a tab of its own, with the steps that many tests take."""

from playwright.sync_api import expect

SHOW_AGAIN = "document.dispatchEvent(new Event('visibilitychange'))"


class Tab:
    def __init__(self, page):
        self.page = page
        self.reply = page.locator(".reply").last
        self.answer = self.reply.locator(".answer")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.page.get_by_label("Message", exact=True).fill(text)
        self.page.keyboard.press("Enter")

    def wait_for_end(self):
        expect(self.reply).to_have_attribute("aria-busy", "false")

    def ask(self, text):
        self.send(text)
        self.wait_for_end()

    def show_again(self):
        """A headless tab is always visible, so the event is all there is to a return to it."""
        self.page.evaluate(SHOW_AGAIN)
