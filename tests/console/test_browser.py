"""The console in a real Chromium."""

import re
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.console.shop import (
    CLOSING,
    MARKUP,
    OPENING,
    TICKET,
    approval_of,
    approved,
    refunded,
    valve,
)
from tests.support.waiting import eventually

CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
PHONE = {"width": 360, "height": 740}

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.skipif(CHROMIUM is None, reason="There is no Chromium on PATH."),
]
expect.set_options(timeout=30_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


async def link(shop, who="acme"):
    return (await shop.ok("POST", "/v1/console/links", who=who))["path"]


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, shop):
    """Signed in by a link. A script's error, or anything that the policy blocks, fails the test."""
    async with await browser.new_context(base_url=shop.url) as context:
        page, faults = await context.new_page(), []
        page.requested = []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("pageerror", faults.append)
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        await page.goto(await link(shop), wait_until="commit")
        await page.wait_for_url("/runs")
        yield page
    assert [fault for fault in faults if "Failed to load resource" not in str(fault)] == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_submit_watch_approve_see_the_cost_and_fork(page, shop):
    await page.get_by_role("link", name="Agents").click()
    await page.get_by_role("link", name="support").click()
    await expect(page.locator("h1")).to_contain_text("1 runner")
    await page.get_by_label("Order Id").fill("A-1001")
    await page.get_by_label("Complaint").fill("Cracked.")
    await page.get_by_label("Urgency").select_option("urgent")
    await page.get_by_label("As user").fill("grace")
    valve.hold()
    refunded.clear()
    await button(page, "Run").click()
    await expect(page.locator("#input")).to_contain_text('"urgency": "urgent"')
    run = page.url.rpartition("/")[2]

    await page.get_by_role("link", name="Review").click()  # It appears with no reload.
    await expect(page.locator("#arguments")).to_contain_text('"dollars": 64')
    await expect(page.locator("#untrusted")).to_contain_text("it arrived cracked")
    assert refunded == []
    await button(page, "Approve").click()
    async with page.expect_response(re.compile("/live")):
        await page.get_by_role("link", name="Watch the run").click()
    await expect(page.locator(".model.going")).to_contain_text("model 3")
    await expect(page.locator(".model.going")).to_contain_text("held")
    valve.step()
    await expect(page.locator("#text")).to_contain_text(OPENING[:40])
    await expect(page.locator("#status")).to_have_text("running")
    valve.step()
    await expect(page.locator("#output")).to_contain_text(CLOSING)
    valve.turns = None
    assert refunded == [("A-1001", 64)]

    cost = f"${float((await shop.result(run))['cost_usd']):.4f}"
    await expect(page.locator("#facts")).to_contain_text(cost)
    await page.get_by_role("link", name="Spend").click()
    await page.get_by_role("link", name="By user").click()
    await expect(page.locator("#chart rect", has_text=f"grace · {cost} spent")).to_be_visible()

    await page.goto(f"/runs/{run}")
    await page.get_by_text("model 3").click()
    await page.get_by_role("link", name="Fork here").click()
    await page.get_by_role("textbox", name="Message").fill("Be brief.")
    await button(page, "Start the fork").click()
    await expect(page.locator("#status")).to_have_text("completed")
    await expect(page.locator("#steps")).to_contain_text("Forked at step 3")
    assert run not in page.url
    assert refunded == [("A-1001", 64)]


async def test_markup_stays_text_and_loads_nothing_and_every_page_fits_a_phone(page, shop, pages):
    echoed = await shop.submit("parrot", MARKUP, user=MARKUP, id=MARKUP)
    asked = await approved(shop, echoed)
    more = f"/runs/{echoed}", f"/runs/{echoed}/prompt?step=3", f"/inbox/{asked}", "/runs/<img>"
    await page.set_viewport_size(PHONE)
    shown = 0
    for path in (*pages.values(), *more):
        await page.goto(path)
        found = await page.evaluate(
            """() => ({
                foreign: document.querySelectorAll("#injected, main img, main script").length,
                overflow: document.documentElement.scrollWidth - innerWidth,
                unnamed: [...document.querySelectorAll("input, select, textarea")]
                    .filter((control) => control.labels?.length === 0).length,
                text: document.querySelector("main").textContent,
            })"""
        )
        shown += MARKUP in found.pop("text")
        assert found == {"foreign": 0, "overflow": 0, "unnamed": 0}, path
    assert shown > 12
    assert [url for url in page.requested if not url.startswith(shop.url) or ".png" in url] == []


async def test_a_link_works_once_and_leaves_nothing_in_the_address(page, browser, shop):
    path = await link(shop, "globex")
    await page.goto(path)  # With a session already, it asks first.
    await expect(page).to_have_url("/sign-in")
    await button(page, "Use the link").click()
    await expect(page.locator(".account summary")).to_contain_text("globex")
    assert await page.evaluate("document.cookie") == ""
    assert not any(path.partition("#")[2] in url for url in page.requested)

    await page.context.clear_cookies()
    await page.goto(path, wait_until="commit")
    await expect(page.get_by_role("alert")).to_contain_text("That link has been used")


async def test_a_live_list_keeps_what_is_typed_and_where_the_focus_is(page, shop):
    await page.get_by_label("Run id").fill("half-typed")
    run = await shop.submit("greeter")
    await expect(page.locator(f"#{run}")).to_contain_text("completed")
    await expect(page.get_by_label("Run id")).to_have_value("half-typed")
    await expect(page.get_by_label("Run id")).to_be_focused()
    await page.get_by_label("Run id").fill(run[4:14])
    await page.keyboard.press("Enter")
    await expect(page.locator("#runs tbody tr")).to_have_count(1)


async def test_a_call_is_denied_and_a_run_cancelled_by_keyboard_alone(page, shop):
    async def reach(name):
        for _ in range(60):
            await page.keyboard.press("Tab")
            if await page.evaluate("document.activeElement.textContent") == name:
                style = await page.evaluate("getComputedStyle(document.activeElement).outlineStyle")
                assert style == "solid"
                return await page.keyboard.press("Enter")
        pytest.fail(f"Tab does not reach {name}.")

    denied, cancelled = [await shop.submit("support", TICKET) for _ in range(2)]
    await page.goto(f"/inbox/{await approval_of(shop, denied)}")
    await reach("Skip to the content")
    await reach("Deny")
    await expect(page.locator(".title")).to_contain_text("denied")
    await approval_of(shop, cancelled)
    await page.goto(f"/runs/{cancelled}")
    await reach("Cancel")
    await reach("Cancel the run")
    await expect(page.locator("#status")).to_have_text("cancelled")


async def test_a_room_is_a_chat(page, shop):
    await page.goto("/rooms")
    await page.locator("#new summary").click()
    await page.get_by_label("Owner").fill("ada")
    await page.get_by_label("greeter").check()
    await button(page, "Make the room").click()
    await page.get_by_role("textbox", name="Message").fill("Anyone there?")
    await page.keyboard.press("Control+Enter")
    await expect(page.locator(".chat .agent")).to_contain_text("How can I help?")


async def test_an_open_page_goes_to_sign_in_when_its_key_is_revoked(page, shop):
    key = await shop.ok("POST", "/v1/keys", {"name": "test", "roles": ["observer"]})
    await page.goto("/sign-in?next=/agents")
    await page.get_by_label("API key or token").fill(key["token"])
    await page.keyboard.press("Enter")
    await page.wait_for_url("/agents")
    await shop.ok("DELETE", f"/v1/keys/{key['id']}")
    await eventually(lambda: "/sign-in" in page.url)
    assert not any(key["token"] in url for url in page.requested)
