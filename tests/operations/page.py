"""Drives the dashboard in Chromium."""

import os
import shutil
from pathlib import Path

from selenium import webdriver
from selenium.webdriver import Keys
from support import wait_for


class Page:
    def __init__(self, folder):
        self.downloads = folder / "downloads"
        self.screenshots = Path(os.environ.get("COORD_TEST_SCREENSHOTS", folder))
        options = webdriver.ChromeOptions()
        for option in ("headless=new", "no-sandbox", "window-size=1280,1150", "force-dark-mode"):
            options.add_argument(f"--{option}")
        options.accept_insecure_certs = True
        options.add_experimental_option("prefs", {"download.default_directory": str(self.downloads)})
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        self.browser = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
        self.run = self.browser.execute_script

    def sign_in(self, site, token):
        self.browser.get(site)
        self.find("#token").send_keys(token + "\n")
        self.find("nav a")
        # The sign-in page itself has the status 401, which Chromium logs as an error.
        (entry,) = self.browser.get_log("browser")
        assert "status of 401" in entry["message"], entry

    def text(self):
        return self.run("return document.body.innerText")

    def shows(self, *words):
        wait_for(words, lambda: all(word in self.text() for word in words))

    def count(self, selector, condition="true"):
        script = f"return [...document.querySelectorAll(arguments[0])].filter((it) => {condition}).length"
        return self.run(script, selector)

    def find(self, selector):
        return wait_for(selector, lambda: self.run("return document.querySelector(arguments[0])", selector))

    def value(self, selector):
        return self.find(selector).get_property("value")

    def fill(self, selector, text):
        self.find(selector).send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.BACKSPACE, text)

    def keys(self, *keys):
        webdriver.ActionChains(self.browser).send_keys(*keys).perform()

    def press(self, label):
        """Uses a button or a link by keyboard alone: Tab until it has the focus, then Enter."""
        has_label = (
            "(it.ariaLabel ?? it.textContent) == arguments[0] && it.ariaDisabled != 'true' && !it.disabled"
        )
        search = f"""return [...(document.querySelector('dialog') ?? document).querySelectorAll('a, button')]
            .some((it) => {has_label})"""
        wait_for(label, lambda: self.run(search, label))
        for _ in range(300):
            if self.run(
                f"const it = document.activeElement; return it.matches('a, button') && {has_label}", label
            ):
                return self.keys(Keys.ENTER)
            self.keys(Keys.TAB)
        raise AssertionError(f"Tab does not reach {label}")

    def drop(self, *paths):
        box = self.run("return arguments[0].getBoundingClientRect()", self.find("#drop"))
        data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            event = {"type": kind, "x": box["x"] + 20, "y": box["y"] + 10, "data": data}
            self.browser.execute_cdp_cmd("Input.dispatchDragEvent", event)

    def screenshot(self, name):
        """Saves the page in dark colours, and in light ones at a phone's width, which it must fit."""
        cdp = self.browser.execute_cdp_cmd
        for suffix, width, scheme in (("-phone", 360, "light"), ("", 1280, "dark")):
            cdp(
                "Emulation.setEmulatedMedia",
                {"features": [{"name": "prefers-color-scheme", "value": scheme}]},
            )
            size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
            cdp("Emulation.setDeviceMetricsOverride", size)
            height = self.run(
                "dispatchEvent(new Event('redraw')); return document.documentElement.scrollHeight"
            )
            assert self.run("return document.documentElement.scrollWidth") <= width, name
            cdp(
                "Emulation.setDeviceMetricsOverride",
                size | {"height": 900 if self.count("dialog") else height},
            )
            wait_for("the images", lambda: not self.count("img", "(it.loading = 'eager') && !it.complete"))
            self.browser.save_screenshot(self.screenshots / f"{name}{suffix}.png")
        cdp("Emulation.clearDeviceMetricsOverride", {})

    def assert_is_sound(self, *expected_statuses):
        """Nothing came from another origin, every control has a name, and the console has no error."""
        origins = "return performance.getEntriesByType('resource').map(({ name }) => new URL(name).origin)"
        assert set(self.run(origins)) == {self.run("return location.origin")}
        assert self.count("input:not([hidden]), select, textarea", "!it.ariaLabel && !it.labels.length") == 0
        errors = [entry["message"] for entry in self.browser.get_log("browser")]
        unexpected = [text for text in errors if not any(f"of {code}" in text for code in expected_statuses)]
        assert not unexpected, unexpected
