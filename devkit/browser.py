"""ComfyUI's own frontend, in a headless browser."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from playwright.sync_api import Page, sync_playwright

from . import paths
from .server import Server
from .setup import find_system_browser

SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.ShowMissingModelsWarning": False,
    "Comfy.Minimap.Visible": False,
    "LiteGraph.Canvas.MaximumFps": 10,  # software rendering would otherwise occupy a core
}
NEWEST_FRONTEND_FLAGS = [
    "--front-end-root",
    str(paths.FRONTEND / "comfyui_frontend_package" / "static"),
]
OFFLINE_BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]


@contextmanager
def open_frontend(server: Server, size: tuple[int, int] = (1600, 900)) -> Iterator[Page]:
    server.send_request("/settings", SETTINGS)
    address = f"http://127.0.0.1:{server.port}/"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_system_browser(), args=OFFLINE_BROWSER_FLAGS
        )
        page = browser.new_page(viewport={"width": size[0], "height": size[1]})
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(address)
        page.wait_for_function("() => !!window.LiteGraph?.registered_node_types.VDCApplyEdit")
        page.wait_for_function("() => !!window.app?.graph")
        page.wait_for_timeout(2000)  # it then opens its default workflow, replacing any other
        yield page
        browser.close()


def open_workflow(page: Page, workflow: dict[str, Any]) -> dict[str, Any]:
    """Load `workflow`, and return the prompt that the frontend would queue."""
    script = "async w => { await app.loadGraphData(w); return (await app.graphToPrompt()).output }"
    prompt: dict[str, Any] = page.evaluate(script, workflow)
    return prompt


def queue_prompt(page: Page, prompt: dict[str, Any]) -> str:
    """Queue `prompt` instead of the open workflow, whose nodes then show its results."""
    script = """async output => {
        const { workflow } = await app.graphToPrompt()
        return (await app.api.queuePrompt(0, { output, workflow })).prompt_id
    }"""
    return str(page.evaluate(script, prompt))
