"""A real JupyterLab on the loopback interface, and the Chromium found on PATH."""

import json
import os
import shutil
import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=90_000)  # generous, for a busy machine; nothing waits for it to pass


@pytest.fixture(scope="session")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """A page that fails its test on a console error, a dialog or a request to another host."""
    context = browser.new_context(viewport={"width": 1280, "height": 1100})
    context.set_default_timeout(90_000)
    page, faults = context.new_page(), []

    def refuse(route):
        faults.append(f"request for {route.request.url}")
        route.abort()

    local = "http://127.0.0.1:", "file:", "data:", "blob:"
    page.route(lambda url: not url.startswith(local), refuse)
    page.on("console", lambda m: m.type == "error" and faults.append(f"{m.text} {m.location}"))
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("dialog", lambda dialog: (faults.append(f"dialog {dialog.message}"), dialog.dismiss()))
    yield page
    context.close()
    assert faults == []


class Lab:
    def __init__(self, folder, url, token):
        self.folder, self.url, self.token = folder, url, token

    def open(self, page, name, cells):
        """Opens a new notebook, which is untrusted, and waits for its kernel."""
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
        nbformat.write(notebook, self.folder / f"{name}.ipynb")
        page.goto(f"{self.url}lab/workspaces/{name}/tree/{name}.ipynb?token={self.token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
        )
        self.command(page, "application:toggle-left-area")

    def run(self, page, name, code):
        """Opens a notebook of one cell, and runs it."""
        self.open(page, name, [nbformat.v4.new_code_cell(code)])
        self.command(page, "notebook:run-all-cells")
        errors = page.locator(".jp-OutputArea [data-mime-type$=stderr]")
        assert errors.all_text_contents() == []

    def command(self, page, name, **arguments):
        script = "([name, args]) => jupyterapp.commands.execute(name, args).then(() => null)"
        page.evaluate(script, [name, arguments])

    def evaluate(self, page, expression):
        """The repr of an expression in the notebook's kernel."""
        script = """async (value) => {
            const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
            const request = kernel.requestExecute({ code: "", user_expressions: { value } });
            return (await request.done).content.user_expressions.value;
        }"""
        reply = page.evaluate(script, expression)
        assert reply["status"] == "ok", reply
        return reply["data"]["text/plain"]


@pytest.fixture(scope="session")
def lab(browser, tmp_path_factory):
    home, folder = tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("notebooks")
    places = "CONFIG_DIR", "DATA_DIR", "RUNTIME_DIR"
    environment = {f"JUPYTER_{place}": str(home / place) for place in places}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        f"--ServerApp.root_dir={folder}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            env={**os.environ, **environment, "IPYTHONDIR": str(home / "ipython")},
            stdout=log,
            stderr=log,
        )
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in (text := (home / "log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, text
            time.sleep(0.1)
        (record,) = (home / "RUNTIME_DIR").glob("jpserver-*.json")
        address = json.loads(record.read_text())
        yield Lab(folder, address["url"], address["token"])
    finally:
        server.terminate()
        server.wait()
