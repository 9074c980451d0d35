"""Uses the web console of a real daemon in headless Chromium.

usage: console.py FRESHET_BINARY [SCREENSHOT_FOLDER]

Chromium is found on PATH, unless FRESHET_TEST_CHROMIUM names it.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from playwright.sync_api import Browser, ConsoleMessage, Locator, Page, expect, sync_playwright

T = TypeVar("T")

PATIENCE_SECONDS = 45
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
PASSWORD = "pässwörd 密码"

MARKUP = "<img src=x onerror=alert(1)>"
ODD_DATABASE = "o'd`d"
ODD_TABLE = f"{MARKUP} \"a\" `b` 'c' $1; 100%"
ODD_NAME = f"{ODD_DATABASE}.{ODD_TABLE}"
ODD_DYNAMIC = f"{MARKUP}`'"
ODD_PAYLOAD = f'</pre></script><script>alert(2)</script>{MARKUP} &amp; "`'


def quoted(*parts: str) -> str:
    return ".".join(f"`{part.replace('`', '``')}`" for part in parts)


PRELUDE = """
CREATE CATALOG IF NOT EXISTS src WITH (type = filesystem, path = '../src');
SET execution.checkpointing.interval = 500ms;
"""
SHOP = rf"""{PRELUDE}
CREATE TABLE IF NOT EXISTS orders AS TABLE src.`shop_\d+`.orders;
CREATE DYNAMIC TABLE IF NOT EXISTS revenue WITH (freshness = 'upstream') AS
SELECT country, sum(total) AS total FROM orders GROUP BY country;
CREATE TABLE IF NOT EXISTS clicks AS TABLE src.web.clicks;
CREATE DYNAMIC TABLE IF NOT EXISTS daily PARTITIONED BY (day) AS
SELECT count(*) AS clicks, day FROM clicks WHERE day = SESSION_CONFIGS()['dt.args.day'] GROUP BY day;
"""
ODD = f"""{PRELUDE}
CREATE DATABASE IF NOT EXISTS {quoted(ODD_DATABASE)};
CREATE TABLE IF NOT EXISTS {quoted(ODD_DATABASE, ODD_TABLE)} AS TABLE src.web.odd;
CREATE DYNAMIC TABLE IF NOT EXISTS {quoted(ODD_DYNAMIC)} AS
SELECT CAST(n AS BIGINT) AS n FROM {quoted(ODD_DATABASE, ODD_TABLE)};
"""
STRICT = f"""{PRELUDE}
CREATE TABLE IF NOT EXISTS strict (id BIGINT) WITH ('errors.mode' = 'fail') AS TABLE src.web.strict;
"""


def eventually(find: Callable[[], T], what: str) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := find()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return found


class Daemon:
    """A scratch project, and the process that serves it."""

    def __init__(self, binary: str, folder: Path) -> None:
        self.binary, self.folder, self.log = binary, folder, folder / "log"
        (folder / "pipelines").mkdir()

    def append(self, path: str, *lines: object) -> None:
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a", encoding="utf-8") as out:
            out.write("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))

    @contextmanager
    def serving(self, password: str | None = None) -> Iterator[None]:
        env = {name: value for name, value in os.environ.items() if not name.startswith("FRESHET_")}
        env |= {"FRESHET_PASSWORD": password} if password else {}
        command = [self.binary, "serve", "--warehouse", "warehouse", "--pipelines", "pipelines"]
        command += ["--pg-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)
        try:
            self.url = eventually(self.address, "the daemon's address")
            eventually(lambda: self.is_ready(password), "/readyz")
            yield
        except BaseException:
            print(f"The daemon's log:\n{self.log.read_text()[-6000:]}", file=sys.stderr)
            raise
        finally:
            self.stop()

    def address(self) -> str:
        assert self.process.poll() is None, "the daemon has exited"
        found = re.search(r"HTTP on (http://127\.0\.0\.1:\d+)\D", self.log.read_text())
        return found[1] if found else ""

    def is_ready(self, password: str | None) -> bool:
        headers = {"Authorization": f"Bearer {password}".encode().decode("latin-1")} if password else {}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(urllib.request.Request(f"{self.url}/readyz", headers=headers), timeout=5).close()
        except OSError:
            return False
        return True

    def reload(self) -> None:
        self.process.send_signal(signal.SIGHUP)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    @contextmanager
    def taking_orders(self) -> Iterator[None]:
        done = threading.Event()

        def feed() -> None:
            while not done.wait(0.25):
                self.append("src/shop_1/orders/a.json", *[{"id": 3, "country": "DE", "total": 1}] * 10)

        feeder = threading.Thread(target=feed)
        feeder.start()
        try:
            yield
        finally:
            done.set()
            feeder.join()


class Console:
    """A browser tab, and all that went wrong in it."""

    def __init__(self, page: Page, daemon: Daemon, screenshots: Path | None) -> None:
        self.page, self.daemon, self.screenshots = page, daemon, screenshots
        self.faults: list[str] = []
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.on("console", self.hear)
        page.on("pageerror", lambda error: self.faults.append(f"exception: {error}"))
        page.on("dialog", lambda dialog: (self.faults.append("data ran as a script"), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith(daemon.url) or self.faults.append(f"fetched {sent.url}"))

    def hear(self, message: ConsoleMessage) -> None:
        # Chromium logs each refused request, and the tests provoke some.
        if message.type in ("error", "warning") and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def open(self, *route: str) -> None:
        self.page.goto(f"{self.daemon.url}/#/{'/'.join(quote(part, safe='') for part in route)}")

    def follow(self, name: str) -> None:
        self.page.get_by_role("link", name=name, exact=True).click()

    def press(self, name: str, within: Locator | None = None) -> None:
        (within or self.page).get_by_role("button", name=name, exact=True).click()

    def row(self, *texts: str) -> Locator:
        rows = self.page.locator("tbody tr")
        for text in texts:
            rows = rows.filter(has_text=text)
        return rows

    def node(self, name: str) -> Locator:
        return self.page.locator(".node").filter(has=self.page.get_by_text(name, exact=True))

    def run(self, sql: str) -> Locator:
        self.page.get_by_role("textbox", name="SQL").fill(sql)
        self.page.keyboard.press("Control+Enter")
        return self.page.get_by_role("region", name="Result")

    def await_poll(self) -> None:
        """The second request shows that the answer to the first has been drawn."""
        for _ in range(2):
            self.page.wait_for_event("request", lambda sent: sent.url.endswith("/api/v1/pipelines"))

    def look(self, name: str) -> None:
        if self.screenshots:
            self.page.screenshot(path=self.screenshots / f"{name}.png")
        assert self.page.locator("img, body :not(script) script").count() == 0, f"{name}: data became markup"
        assert not self.faults, self.faults


@contextmanager
def open_console(browser: Browser, daemon: Daemon, screenshots: Path | None) -> Iterator[Console]:
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        console = Console(context.new_page(), daemon, screenshots)
        try:
            yield console
        except BaseException:
            print(f"Faults: {console.faults}\nThe page:\n{console.page.inner_text('body')[:4000]}", file=sys.stderr)
            raise
        assert not console.faults, console.faults


def check_lineage(console: Console) -> None:
    page = console.page
    console.open()
    expect(page.locator(".node")).to_have_count(11)
    expect(page.locator(".edge")).to_have_count(7)
    for chain in [(r"src.shop_\d+.orders", "orders", "revenue"), ("src.web.odd", ODD_NAME, ODD_DYNAMIC)]:
        source, table, dynamic = (console.node(name).bounding_box() for name in chain)
        assert source["x"] < table["x"] < dynamic["x"] and source["y"] == table["y"] == dynamic["y"], chain
    expect(console.node("strict").get_by_role("img", name="failed")).to_be_visible()
    expect(page.locator(".edge.flowing")).to_have_count(1)
    console.look("overview")

    light = page.screenshot(clip={"x": 0, "y": 0, "width": 4, "height": 4})
    page.emulate_media(color_scheme="dark")
    assert page.screenshot(clip={"x": 0, "y": 0, "width": 4, "height": 4}) != light
    console.look("overview-dark")
    page.emulate_media(color_scheme="light")

    page.get_by_role("searchbox").fill("revenue")
    expect(page.locator(".node strong")).to_have_text([r"src.shop_\d+.orders", "orders", "revenue"])
    console.node("orders").press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("orders")


def check_charts(console: Console) -> None:
    page = console.page
    console.open("pipelines", "orders")
    expect(page.locator(".heading .badge")).to_have_text("running")
    for title, reading in [("Throughput", r"^[1-9].* rows/s"), ("Bytes read", r"^[1-9].*B/s"), ("Lag", r"^\d.*B")]:
        chart = page.get_by_role("figure", name=title)
        expect(chart.locator(".reading")).to_have_text(re.compile(reading))
        expect(chart.locator(".line")).to_have_attribute("d", re.compile(r"^M[\d.,]+L[\d.,]+"))
    line = page.get_by_role("figure", name="Throughput").locator(".line")
    expect(line).not_to_have_attribute("d", line.get_attribute("d"))
    page.locator(".canvas").first.hover()
    expect(page.locator("figcaption").first).to_contain_text("Throughput at ")


def check_shards_and_schema(console: Console) -> None:
    console.open("pipelines", "orders")
    expect(console.row().locator("strong")).to_have_text(["shop_1.orders", "shop_2.orders"])
    console.daemon.append("src/shop_3/orders/a.json", {"id": 4, "country": "SE", "total": 9.5, MARKUP: "x"})
    expect(console.row("shop_3.orders", "a.json", "byte")).to_be_visible()
    console.look("shards")
    console.follow("Schema history")
    expect(console.row("widen column", "total", "BIGINT", "DOUBLE", "shop_3")).to_be_visible()
    expect(console.row("add column", MARKUP)).to_be_visible()
    console.look("schema")
    console.follow("Rejected records")
    expect(console.page.get_by_text("No rejected records")).to_be_visible()


def check_rejected_records(console: Console) -> None:
    page = console.page
    console.open("pipelines")
    console.row(ODD_NAME).get_by_role("link", name="1", exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(ODD_NAME)
    payload = console.row("line 2", "invalid JSON").locator("pre")
    expect(payload).to_have_text(ODD_PAYLOAD)
    console.look("rejected")

    payload.select_text()
    console.await_poll()
    assert page.evaluate("getSelection().toString()") == ODD_PAYLOAD, "a poll dropped the selection"


def check_failures(console: Console) -> None:
    page = console.page
    console.open("pipelines", "strict")
    expect(page.locator(".heading .badge")).to_have_text("failed")
    expect(page.locator("pre.error")).to_contain_text(MARKUP)
    console.daemon.append(f"pipelines/{MARKUP}.sql", f"CREATE {MARKUP};")
    console.daemon.reload()
    banner = page.get_by_role("alert").filter(has_text=f"{MARKUP}.sql")
    expect(banner.locator("pre")).to_contain_text(f"CREATE {MARKUP}")
    console.look("failures")
    (console.daemon.folder / f"pipelines/{MARKUP}.sql").unlink()
    console.daemon.reload()
    expect(banner).to_have_count(0)


def check_suspending(console: Console) -> None:
    for section, name, state in [("pipelines", ODD_NAME, "running"), ("dynamic-tables", "revenue", "scheduled")]:
        console.open(section)
        row = console.row(name)
        console.press("Suspend", row)
        expect(row.locator(".badge")).to_have_text("suspended")
        expect(row.get_by_role("button", name="Resume")).to_be_enabled()
        console.look(section)
        # The button has kept the focus.
        console.page.keyboard.press("Enter")
        expect(row.locator(".badge")).to_have_text(state)


def check_refreshing(console: Console) -> None:
    page, notice = console.page, console.page.locator(".notice")
    console.open("dynamic-tables", "revenue")
    expect(console.row("succeeded", "upstream", "incremental").first).to_be_visible()
    console.press("Refresh")
    expect(notice).to_contain_text("Refreshed revenue")
    expect(console.row("succeeded", "manual")).to_be_visible()
    console.look("refresh-history")
    console.follow("Definition")
    expect(page.locator(".definition")).to_contain_text("GROUP BY country")

    console.open("dynamic-tables")
    console.follow("Refresh…")
    day = "it's; $2"
    page.get_by_label("Parameter dt.args.day").fill(day)
    page.get_by_label("Partition day").fill(day)
    console.press("Refresh")
    expect(notice).to_contain_text("Refreshed daily: 1 row inserted")
    console.follow("Partitions")
    expect(console.row("day = 'it''s; $2'", f"dt.args.day = {day}", "active")).to_be_visible()
    console.look("partitions")

    console.open("dynamic-tables", ODD_DYNAMIC)
    console.press("Refresh")
    expect(notice).to_contain_text(f"'{MARKUP}'")
    expect(page.locator(".heading .badge")).to_have_text("failing")
    expect(console.row("failed", MARKUP)).to_be_visible()
    console.look("failed-refresh")
    console.press("Dismiss")
    expect(notice).to_have_count(0)


def check_editor(console: Console) -> None:
    page = console.page
    console.open("pipelines", ODD_NAME)
    console.press("Query")
    expect(page.locator(".result td")).to_have_text([MARKUP])

    decimal = "12345678901234567890.123456789"
    result = console.run(
        f"SELECT 9007199254740993 AS {quoted(MARKUP)}, CAST('{decimal}' AS DECIMAL(29, 9)) AS exact,\n"
        "  NULL AS nothing, [9007199254740993] AS list, named_struct('tag', 'img') AS nested"
    )
    expect(result.locator("th")).to_have_text([MARKUP, "exact", "nothing", "list", "nested"])
    cells = ["9007199254740993", decimal, "NULL", "[9007199254740993]", '{"tag":"img"}']
    expect(result.locator("td")).to_have_text(cells)
    console.look("editor")

    expect(console.run(f"SELECT 1;\nDROP {MARKUP}").get_by_role("alert")).to_contain_text(re.compile(r"<img.*\^", re.S))
    console.look("editor-error")
    page.get_by_role("textbox").evaluate("box => box.setSelectionRange(0, 8)")
    console.press("Run")
    expect(result.locator("td")).to_have_text(["1"])

    expect(console.run("CREATE TABLE notes (id BIGINT)")).to_contain_text("Done in")
    expect(console.run("CREATE TABLE IF NOT EXISTS notes (id STRING)").locator(".warning")).to_contain_text("notes")
    expect(console.run("SELECT * FROM generate_series(1, 5000)")).to_contain_text("The first 1,000 rows")

    console.run("SELECT sum(value % 7) FROM generate_series(1, 1000000000000)")
    console.press("Cancel")
    expect(result).to_have_text("Cancelled")
    console.press("SHOW TABLES")
    console.press("Run")
    expect(console.row("notes")).to_be_visible()


def check_many_pipelines(console: Console) -> None:
    """The daemon's answer is multiplied on its way, since only the page is in question."""
    page = console.page
    [model, *_] = page.evaluate("fetch('/api/v1/pipelines').then(answer => answer.json())")
    many = [model | {"name": f"t{n:03}", "sink": f"t{n:03}", "source": f"src.db.t{n:03}"} for n in range(200)]
    page.route("**/api/v1/pipelines", lambda route: route.fulfill(json=many))
    console.open()
    page.get_by_role("searchbox").fill("t")
    expect(console.row()).to_have_count(200)
    page.locator(".lineage").evaluate("graph => graph.scrollTop = 5000")
    console.await_poll()
    assert page.locator(".lineage").evaluate("graph => graph.scrollTop") == 5000, "a poll scrolled the graph"
    page.keyboard.type("19")
    expect(console.row()).to_have_count(10)
    expect(page.locator(".node")).to_have_count(20)
    console.look("many")
    page.unroute_all(behavior="wait")


def check_signing_in(console: Console) -> None:
    page = console.page
    console.open("dynamic-tables")
    password = page.get_by_label("Password")
    expect(password).to_be_focused()
    password.fill("wrong")
    console.press("Sign in")
    expect(page.get_by_role("alert")).to_contain_text("wrong")
    console.look("sign-in")
    password.fill(PASSWORD)
    password.press("Enter")
    expect(page.get_by_text("No dynamic tables yet")).to_be_visible()
    console.press("Sign out")
    password.fill(PASSWORD)
    password.press("Enter")
    console.follow("SQL")
    page.reload()
    expect(console.run("SELECT 42").locator("td")).to_have_text("42")


def check_empty_and_unreachable(console: Console) -> None:
    console.open("pipelines", MARKUP)
    expect(console.page.get_by_text(f"There is no pipeline “{MARKUP}”")).to_be_visible()
    console.page.goto(f"{console.daemon.url}/#/%")
    expect(console.page.get_by_text("No pipelines yet")).to_be_visible()
    console.daemon.stop()
    expect(console.page.get_by_role("alert")).to_contain_text("The daemon is unreachable")
    console.look("unreachable")


def run_checks(console: Console, *checks: Callable[[Console], None]) -> None:
    for check in checks:
        started = time.monotonic()
        check(console)
        print(f"ok {check.__name__} ({time.monotonic() - started:.1f} s)", flush=True)


def write_project(daemon: Daemon) -> None:
    daemon.append("src/shop_1/orders/a.json", {"id": 1, "country": "DE", "total": 20})
    daemon.append("src/shop_2/orders/a.json", {"id": 2, "country": "JP", "total": 12})
    daemon.append("src/web/clicks/a.json", {"day": "2026-01-01"}, {"day": "it's; $2"})
    daemon.append("src/web/odd/a.json", {"n": MARKUP}, ODD_PAYLOAD)
    daemon.append("src/web/strict/a.json", {"id": 1})
    for name, statements in {"shop": SHOP, "odd": ODD, "strict": STRICT}.items():
        daemon.append(f"pipelines/{name}.sql", statements)


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    binary = str(Path(sys.argv[1]).resolve())
    screenshots = Path(sys.argv[2]) if len(sys.argv) == 3 else None
    chromium = os.environ.get("FRESHET_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        sys.exit("Chromium is not on PATH: install it, or set FRESHET_TEST_CHROMIUM")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)

    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as scratch:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        busy, guarded = (Daemon(binary, Path(tempfile.mkdtemp(dir=scratch))) for _ in range(2))
        write_project(busy)
        with busy.serving(), open_console(browser, busy, screenshots) as console:
            busy.append("src/web/strict/a.json", {"id": MARKUP})
            with busy.taking_orders():
                run_checks(console, check_lineage, check_charts, check_shards_and_schema)
            run_checks(console, check_rejected_records, check_failures, check_suspending, check_refreshing)
            run_checks(console, check_editor, check_many_pipelines)
        with guarded.serving(PASSWORD), open_console(browser, guarded, screenshots) as console:
            run_checks(console, check_signing_in, check_empty_and_unreachable)


if __name__ == "__main__":
    main()
