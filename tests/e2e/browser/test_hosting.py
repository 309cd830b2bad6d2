"""The tab inside TensorBoard: prefixes, reloads, many tabs, themes, and a server that comes and goes."""

import pytest
from playwright.sync_api import expect
from support.harness import PROGRAMS
from support.tab import Tab, launch_chromium

COUNTER = PROGRAMS / "plain" / "tab_counter.py"


def test_without_a_debugger_port_the_tab_says_how_to_start(start_tensorboard, open_tab, context):
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab = open_tab(start_tensorboard(debugger_port=None), hosted=True)
    expect(tab.find("heading", "The debugger is not listening")).to_be_visible()
    tab.button("Copy").click()
    expect(tab.button("Copied")).to_be_visible()
    assert tab.page.evaluate("navigator.clipboard.readText()").endswith("--debugger_port 6064")


def test_under_a_path_prefix_a_reload_changes_nothing(start_tensorboard, launch, open_tab):
    board = start_tensorboard(prefix="/behind/a/proxy")
    tab = open_tab(board, hosted=True)
    expect(tab.find("region", "Launch an unchanged script")).to_contain_text(board.address)
    launch(board, COUNTER)
    tab.press("Next step")
    tab.break_at("counter")
    for step in (1, 2):
        tab.press("Continue")
        expect(tab.viewer("counter").get_by_role("gridcell")).to_have_text(str(step))

    tab.page.reload()
    tab.wait_until_paused(2)
    expect(tab.stop).to_contain_text("Breakpoint at counter")
    expect(tab.find("checkbox", "Break on counter")).to_be_checked()
    expect(tab.viewer("counter").get_by_role("gridcell")).to_have_text("2")


@pytest.mark.parametrize(("count", "locks"), [(8, True), (2, False)], ids=["sharing one poll", "without Web Locks"])
def test_many_tabs_all_follow_the_program(count, locks, board, launch, open_tab, context):
    if not locks:
        context.add_init_script("delete Navigator.prototype.locks")
    launch(board, COUNTER)
    tabs = []
    for _ in range(count):
        tabs.append(open_tab(board))
        tabs[-1].wait_until_paused()

    tabs[-1].press("Next step")
    for tab in tabs:
        tab.wait_until_paused(1)

    tabs.pop(0).page.close()  # It was the one that polled for the rest.
    tabs[0].press("Next step")
    for tab in tabs:
        tab.wait_until_paused(2)


def test_the_tab_says_when_tensorboard_is_gone_and_recovers(start_tensorboard, launch, script, open_tab):
    board = start_tensorboard()
    launch(board, script(COUNTER.read_text(), name="train.py"))
    tab = open_tab(board, hosted=True)
    expect(tab.source).to_contain_text('watch("counter"')

    board.process.kill()
    expect(tab.frame.get_by_role("alert")).to_contain_text("TensorBoard is unreachable")
    expect(tab.button("Step")).to_be_disabled()

    launch(start_tensorboard(port=board.port), script(COUNTER.read_text().replace("counter", "other"), name="train.py"))
    expect(tab.source).to_contain_text('watch("other"')
    expect(tab.frame.get_by_role("alert")).to_be_hidden()
    expect(tab.button("Step")).to_be_enabled()


def test_breakpoints_that_a_restart_of_tensorboard_lost_are_announced_and_can_be_restored(
    start_tensorboard, launch, open_tab
):
    board = start_tensorboard()
    program = launch(board, COUNTER)
    tab = open_tab(board)
    tab.break_at("counter")
    program.kill()
    board.process.kill()
    again = start_tensorboard(port=board.port)
    expect(tab.frame.get_by_role("alert")).to_contain_text("restarted, and lost 1 breakpoint")

    launch(again, COUNTER, "--rate", "0.1")
    tab.button("Restore").click()
    expect(tab.frame.get_by_role("alert")).to_be_hidden()
    tab.press("Continue")
    expect(tab.stop).to_contain_text("Breakpoint at counter")
    expect(tab.find("combobox", "Program")).to_contain_text("--rate 0.1")


def test_the_newest_program_is_followed_unless_another_was_picked(board, launch, script, tab):
    picker = tab.find("combobox", "Program")
    shown = picker.locator("option:checked")
    for name in ("first.py", "second.py"):
        launch(board, script(COUNTER.read_text(), name=name))
        expect(shown).to_contain_text(name)
    picker.select_option(index=1)
    expect(tab.find("list", "first.py")).to_be_visible()
    launch(board, script(COUNTER.read_text(), name="third.py"))
    expect(picker.get_by_role("option")).to_have_count(3)
    expect(shown).to_contain_text("first.py")


def test_the_tab_takes_tensorboards_theme(board, open_tab):
    tab = open_tab(board, hosted=True)
    body = tab.frame.locator("body")
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")
    tab.page.emulate_media(color_scheme="dark")
    tab.page.reload()
    expect(body).to_have_css("background-color", "rgb(48, 48, 48)")


def test_behind_a_proxy_the_tab_names_the_flag_that_lets_it_in(start_tensorboard, playwright):
    # Chromium resolves this name to loopback, and sends it as the Host, as the proxies of Colab and JupyterHub do.
    proxied = launch_chromium(playwright, "--host-resolver-rules=MAP hub.test 127.0.0.1", "--no-proxy-server")
    try:
        tab = Tab(proxied.new_page(), f"http://hub.test:{start_tensorboard().port}/")
        expect(tab.frame.get_by_role("alert")).to_contain_text("--debugger_allowed_hosts hub.test")
        allowed = start_tensorboard("--debugger_allowed_hosts", "hub.test")
        tab = Tab(proxied.new_page(), f"http://hub.test:{allowed.port}/")
        expect(tab.find("heading", "Waiting for a program")).to_be_visible()
    finally:
        proxied.close()


def test_from_another_machine_the_tab_says_where_the_link_is_and_the_link_opens_it(
    start_tensorboard, launch, playwright, outer_address
):
    board = start_tensorboard("--bind_all", prefix="/behind")
    link, url = board.process.wait_for("token=").split()[-1], board.url.replace("localhost", outer_address)
    launch(board, COUNTER)
    browser = launch_chromium(playwright, "--no-proxy-server")
    try:
        tab = Tab(browser.new_page(), url)
        expect(tab.frame.get_by_role("alert")).to_contain_text("TensorBoard printed a link with the token")
        tab.find("textbox", "Link or token").fill("wrong")
        tab.button("Open").click()
        expect(tab.frame.get_by_role("status")).to_contain_text("did not let this browser in")
        tab.find("textbox", "Link or token").fill(f" {link} ")
        tab.button("Open").click()
        tab.wait_until_paused()

        tab = Tab(browser.new_page(), url + link[link.index("data/plugin") :])  # A new page has no cookies.
        tab.press("Next step")
        tab.wait_until_paused(1)
        assert "token" not in tab.page.url
    finally:
        browser.close()
