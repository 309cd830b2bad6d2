"""The Debugger tab as a user finds it: by role and label."""

import os
import re
import shutil
import tempfile
from contextlib import ExitStack, contextmanager

from playwright.sync_api import expect

from support.harness import BIN, PATIENCE, Process, TensorBoard

PATIENCE_MS = PATIENCE * 1000

_QUIET = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
)
_PIXEL = """(canvas, [x, y]) =>
    [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data]"""
# The iframe as TensorBoard makes it, beneath a header of 64 pixels.
_ADD_IFRAME = """window === top && addEventListener("DOMContentLoaded", () => {
    const iframe = document.createElement("iframe");
    iframe.src = "data/plugin_entry.html?name=debugger";
    iframe.style.cssText = "position: fixed; top: 64px; left: 0; width: 100%; height: calc(100% - 64px); border: 0";
    document.body.append(iframe);
})"""


def launch_chromium(playwright, *more_flags):
    """Launch $CHROMIUM, or one on the PATH, or else Playwright's own.

    The headless shell comes first: the whole browser builds a toolbar for each window, which doubles a test's cost.
    """
    path = os.getenv("CHROMIUM") or shutil.which("chromium-headless-shell") or shutil.which("chromium")
    flags = [*_QUIET, *more_flags, *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    return playwright.chromium.launch(executable_path=path, args=flags)


def bare_page(context):
    """Return a page that will load TensorBoard's document, its fonts and the tab, but not TensorBoard's own script.

    That script takes two seconds to start, and gives the tab only its iframe and its theme.
    """
    page = context.new_page()
    devtools = context.new_cdp_session(page)
    devtools.send("Network.enable")
    devtools.send("Network.setBlockedURLs", {"urls": ["*/index.js?_file_hash=*"]})
    page.add_init_script(_ADD_IFRAME)
    return page


@contextmanager
def debugging(page, *script):
    """For tools that run outside pytest: a TensorBoard of its own, with the script paused at its first step."""
    with ExitStack() as cleanup:
        board = TensorBoard(cleanup.enter_context(tempfile.TemporaryDirectory()))
        cleanup.callback(board.process.kill)
        board.wait_until_up()
        cleanup.callback(Process([BIN / "tb-debugger", "run", "--address", board.address, *script]).kill)
        tab = Tab(page, board.url)
        tab.wait_until_paused()
        yield tab


def pixel(canvas, x, y):
    """The RGB at these shares of the canvas's width and height."""
    return tuple(canvas.evaluate(_PIXEL, [x, y])[:3])


class Tab:
    def __init__(self, page, url):
        self.page = page
        page.goto(f"{url}#debugger")
        self.frame = page.frame_locator("iframe[src*='name=debugger']")
        self.status = self.find("status", "Status")
        self.stop = self.find("region", "Stop")
        self.source = self.find("region", "Source")
        self.pointed_line = self.source.locator("[aria-current=location]")

    def find(self, role, name, within=None):
        return (within or self.frame).get_by_role(role, name=name, exact=True)

    def button(self, name, within=None):
        return self.find("button", name, within)

    def press(self, name):
        """A button of the toolbar."""
        self.button(name, self.find("group", "Run control")).click()

    def wait_until_paused(self, step=0):
        expect(self.status).to_contain_text(re.compile(rf"paused · step {step}\b"))

    def show(self, view):
        self.frame.get_by_role("tab", name=view).click()

    def row(self, tensor):
        """The tensor's row in the tree, brought on screen with the filter."""
        self.find("searchbox", "Filter").fill(tensor)
        return self.find("treeitem", tensor)

    def clear_filter(self):
        self.find("searchbox", "Filter").fill("")

    def break_at(self, tensor):
        toggle = self.row(tensor).get_by_role("checkbox")
        toggle.click()
        expect(toggle).to_be_checked()

    def choose(self, item):
        self.find("menuitem", item).click()

    def from_menu(self, tensor, item):
        self.row(tensor).click(button="right")
        self.choose(item)

    def submit(self, label):
        """Sends the open dialog, and waits for it to be accepted."""
        dialog = self.frame.get_by_role("dialog")
        self.button(label, dialog).click()
        expect(dialog).to_be_hidden()

    def viewer(self, tensor):
        return self.find("region", f"Viewer of {tensor}")

    def view(self, tensor, mode=None):
        self.row(tensor).click()
        if mode:
            self.button(mode, self.viewer(tensor)).click()
        return self.viewer(tensor)

    def slice(self, viewer, text):
        field = self.find("textbox", "Slice", viewer)
        field.fill(text)
        field.press("Enter")

    def watch(self, expression):
        """Adds the expression, and gives the element that shows its result."""
        field = self.find("combobox", "Add a watch expression")
        field.fill(expression)
        field.press("Enter")
        expect(field).to_be_empty()
        return self.find("status", expression)
