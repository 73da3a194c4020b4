"""Debian's headless build of Chromium, which renders no browser UI, driven by Playwright."""

import os
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.prerequisites import require_program

TIMEOUT_MS = 90_000  # for anything to appear on a machine that is busy

_CHROMIUM_FLAGS = [
    "--no-proxy-server",
    "--enable-unsafe-swiftshader",  # WebGL without a GPU
]

# A page's own handler can hide an exception from the console, as OHIF's does, and show a toast.
_REPORT_HIDDEN_ERRORS = """
for (const type of ["error", "unhandledrejection"]) {
    addEventListener(type, (event) => setTimeout(() => {
        const error = event.error ?? event.reason;
        if (event.defaultPrevented) console.error(`uncaught: ${error?.stack ?? error}`);
    }));
}
const reportedToasts = new WeakSet();
window.successToasts = new Set(); // a toast may be gone before a test looks for it
const observer = new MutationObserver(() => {
    for (const toast of document.querySelectorAll("[data-sonner-toast][data-type=success]")) {
        successToasts.add(toast);
    }
    for (const toast of document.querySelectorAll("[data-sonner-toast][data-type=error]")) {
        if (!reportedToasts.has(toast)) console.error(`error toast: ${toast.textContent}`);
        reportedToasts.add(toast);
    }
});
// A tab that a link opens keeps its first, blank window, and replaces only the document.
addEventListener("DOMContentLoaded", () => {
    observer.observe(document, { childList: true, subtree: true });
});
"""

expect.set_options(timeout=TIMEOUT_MS)


def replace_timer_delay(page, delay_ms, new_delay_ms):
    """Make each `setTimeout` of `delay_ms` fire after `new_delay_ms`, from the next page load."""
    page.context.add_init_script(f"""{{
        const original = setTimeout;
        window.setTimeout = (callback, ms, ...rest) =>
            original(callback, ms === {delay_ms} ? {new_delay_ms} : ms, ...rest);
    }}""")


def save_screenshot(page, path):
    """Screenshots are for a person to look at, so CI does not spend time on them."""
    if not os.environ.get("CI"):
        page.screenshot(path=path)


@contextmanager
def launch_chromium():
    """Hold it for one module at most: Playwright keeps an event loop running in this thread."""
    path = require_program("chromium-headless-shell")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS)
        yield browser
        browser.close()


@contextmanager
def open_tab(browser, origin, size=(1366, 768), other_origins=()):
    """Yield a page with its own cookies, which must log no error and ask nothing of other hosts.

    Uncaught exceptions, error toasts and evicted WebGL contexts are errors too, in any tab that
    the page opens. `page.errors` lists those so far. A test takes out the ones that it expects.
    """
    viewport = dict(zip(("width", "height"), size, strict=True))
    with browser.new_context(base_url=origin, viewport=viewport) as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.add_init_script(_REPORT_HIDDEN_ERRORS)
        page = context.new_page()
        page.errors = errors = []

        def record_console_error(message):
            if message.type == "error" or "Too many active WebGL contexts" in message.text:
                errors.append(f"{message.text} {message.location['url']}")

        def record_foreign_request(request):
            if not request.url.startswith((origin, *other_origins, "blob:", "data:")):
                errors.append(f"asked another host for {request.url}")

        context.on("console", record_console_error)
        context.on("request", record_foreign_request)
        context.on("weberror", lambda failure: errors.append(str(failure.error)))
        yield page
        assert not errors, errors
