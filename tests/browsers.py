"""Headless Chromium and Firefox behind one small interface, for local files."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait

PROGRAMS = {
    "chromium": (["chromium", "chromium-browser"], "chromedriver"),
    "firefox": (["firefox-esr", "firefox"], "geckodriver"),
}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def each_browser(folder):
    """A page in each browser on the path, and in each that MIXLENS_REQUIRE_BROWSERS names."""
    pages = []
    for name, (programs, driver) in PROGRAMS.items():
        found = next(filter(None, map(shutil.which, programs)), None), shutil.which(driver)
        if all(found):
            pages.append(Page(name, *found, folder / name))
        elif name in os.environ.get("MIXLENS_REQUIRE_BROWSERS", ""):
            pytest.fail(f"{name} or {driver} isn't on the path")
    return pages or pytest.skip("no browser with its driver is on the path")


def _chromium(program, driver, downloads):
    options = webdriver.ChromeOptions()
    options.binary_location, options.enable_bidi = program, True
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for argument in ["--headless", "--disable-gpu", *QUIET, *(["--no-sandbox"] if as_root else [])]:
        options.add_argument(argument)
    options.add_experimental_option("prefs", {"download.default_directory": downloads})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def _firefox(program, driver, downloads):
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = program, True
    options.add_argument("-headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", downloads)
    options.set_preference("browser.download.open_pdf_attachments_inline", False)
    options.set_preference("browser.download.viewableInternally.enabledTypes", "")
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


class Page:
    """Within `with`, a browser's window. An error or a message in its console fails the test."""

    def __init__(self, name, program, driver, downloads):
        self.name, self._downloads = name, downloads
        self._start = lambda: {"chromium": _chromium, "firefox": _firefox}[name](
            program, driver, str(downloads)
        )

    def __enter__(self):
        self.driver, self._trouble = self._start(), []
        self.driver.script.add_javascript_error_handler(self._trouble.append)
        self.driver.script.add_console_message_handler(self._trouble.append)
        self.resize(1366, 768)
        return self

    def __exit__(self, *_):
        self.driver.quit()
        assert self._trouble == [], self.name

    def open(self, file, fragment=""):
        self.driver.get("about:blank")
        self.driver.get(file.as_uri() + fragment)

    def resize(self, width, height):
        size = {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(self.driver.current_window_handle, size)

    def emulate(self, **media):
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(node => node.innerText)"
        return self.run(script, selector)

    def text(self, selector):
        return self.texts(selector)[0]

    def in_view(self, selector):
        script = """const box = document.querySelector(arguments[0]).getBoundingClientRect();
            return box.top >= 0 && box.bottom <= innerHeight + 1"""
        return self.run(script, selector)

    def press(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def click_at(self, node, across, down):
        """At these shares of its width and height."""
        self.run("arguments[0].scrollIntoView({block: 'center'})", node)
        x, y = (across - 0.5) * node.size["width"], (down - 0.5) * node.size["height"]
        webdriver.ActionChains(self.driver).move_to_element_with_offset(
            node, x, y
        ).click().perform()

    def wait(self, condition):
        WebDriverWait(self.driver, 30, 0.05).until(lambda _: condition())

    def download(self, selector, name):
        self.all(selector)[0].click()
        file = self._downloads / name
        self.wait(lambda: file.is_file() and file.stat().st_size)
        return file.read_bytes()
