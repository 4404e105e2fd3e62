"""Drives ComfyUI's frontend: builds graphs by script, and finds what the user sees."""

from playwright.sync_api import expect

BUILD_SCRIPT = """nodes => {
    const created = {}
    let x = 80
    for (const [name, [kind, inputs]] of Object.entries(nodes)) {
        const node = created[name] = LiteGraph.createNode(kind)
        node.title = name
        node.pos = [x, 130]
        app.graph.add(node)
        x += node.size[0] + 30
        for (const [input, value] of Object.entries(inputs)) {
            if (Array.isArray(value))
                created[value[0]].connect(value[1], node, node.findInputSlot(input))
            else node.widgets.find(widget => widget.name == input).value = value
        }
    }
    Object.assign(app.canvas.ds, { scale: 1, offset: [0, 0] })
    app.canvas.emitBeforeChange()
    app.canvas.emitAfterChange()
    app.canvas.setDirty(true, true)
}"""
FIND_NODE = "window.app?.canvas?.graph?.nodes.find(node => node.title == title)"
# Page.evaluate has no timeout of its own.
AWAIT_MESSAGE = """kinds => new Promise((resolve, reject) => {
    for (const kind of kinds) app.api.addEventListener(kind, event => resolve(event.detail))
    setTimeout(reject, 120_000, new Error(`No message of ${kinds} arrived.`))
})"""
RUN_SCRIPT = f"""async () => {{
    const end = ({AWAIT_MESSAGE})(["execution_success", "execution_error"])
    await app.queuePrompt(0)
    const errors = JSON.stringify(app.lastNodeErrors ?? {{}})
    if (errors != "{{}}") throw new Error(errors)
    return (await end).prompt_id
}}"""
# The contrast ratio of WCAG 2, between two CSS colours.
CONTRAST_FUNCTION = """(...colors) => {
    const context = new OffscreenCanvas(1, 1).getContext("2d")
    const luminances = colors.map(color => {
        context.fillStyle = color
        context.fillRect(0, 0, 1, 1)
        const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map(level =>
            level < 11 ? level / 3294 : (level / 269 + 0.0521) ** 2.4)
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05
    })
    return Math.max(...luminances) / Math.min(...luminances)
}"""


class GraphEditor:
    def __init__(self, page, server):
        self.page, self.server = page, server
        self.last_prompt_id, self.script_errors = None, []
        page.on("pageerror", lambda error: self.script_errors.append(error.stack))

    def set_setting(self, name, value):
        self.page.evaluate("([n, v]) => app.extensionManager.setting.set(n, v)", [name, value])

    def execute_command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def open_graph(self, **nodes):
        """Open a tab with `nodes`: each title has (kind, inputs), and a link is [title, slot]."""
        self.execute_command("Comfy.NewBlankWorkflow")
        self.page.evaluate(BUILD_SCRIPT, nodes)
        return self.page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")

    def select_tab(self, name):
        self.page.locator(".workflow-tab").get_by_text(name, exact=True).click()
        self.page.wait_for_function(
            "name => app.extensionManager.workflow.activeWorkflow.filename == name", arg=name
        )

    def evaluate_on_node(self, title, expression, argument=None):
        """Evaluate `expression`, in which `node` and `argument` are defined."""
        script = f"([title, argument]) => {{ const node = {FIND_NODE}; return {expression} }}"
        return self.page.evaluate(script, [title, argument])

    def get_value(self, title, name):
        return self.evaluate_on_node(
            title, "node.widgets.find(w => w.name == argument).value", name
        )

    def set_value(self, title, name, value):
        expression = """{
            widget: node.widgets.find(w => w.name == argument[0]).setValue(
                argument[1], { e: new PointerEvent("pointerup"), node, canvas: app.canvas })
        }.widget"""
        self.evaluate_on_node(title, expression, [name, value])

    def find_panel(self, title):
        """Return the locator of a node's panel, which LiteGraph keeps outside of the node."""
        self.page.wait_for_function(f"title => {FIND_NODE}", arg=title)
        marker = self.evaluate_on_node(
            title,
            "node.widgets.find(w => w.name == 'vdc_panel').element.dataset.test ??= Math.random()",
        )
        return self.page.locator(f'[data-test="{marker}"]')

    def get_sizes(self):
        """Return the size on screen of each node that has a panel."""
        return self.page.evaluate(
            """() => LiteGraph.vueNodesMode
                ? [...document.querySelectorAll(".lg-node:has(.vdc-panel)")]
                    .map(element => [element.offsetWidth, element.offsetHeight]).sort()
                : app.graph.nodes.filter(node => node.vdcPanel).map(node => [...node.size])"""
        )

    def wait_for_value(self, title, name, value):
        widget = f"{FIND_NODE}.widgets.find(widget => widget.name == name)"
        script = f"([title, name, value]) => {widget}.value == value"
        self.page.wait_for_function(script, arg=[title, name, value])

    def wait_for_message(self, kind):
        self.page.evaluate(AWAIT_MESSAGE, [kind])

    def convert_to_subgraph(self):
        self.page.evaluate("() => { app.graph.convertToSubgraph(new Set(app.graph.nodes)) }")

    def enter_subgraph(self):
        self.page.evaluate(
            "() => { const [n] = app.graph.nodes; app.canvas.openSubgraph(n.subgraph, n) }"
        )

    def dismiss_errors(self):
        """Close the modal error dialog of frontend 1.32."""
        for button in self.page.locator(".p-dialog-close-button").all():
            button.click()

    def measure_link_contrast(self, socket_type):
        """Return the least contrast with the canvas, of a link and of each renderer's slot."""
        script = f"""type => Math.min(...[
            LGraphCanvas.link_type_colors[type],
            app.canvas.default_connection_color_byType[type],
            getComputedStyle(document.body).getPropertyValue(`--color-datatype-${{type}}`),
        ].map(color =>
            color ? ({CONTRAST_FUNCTION})(color, app.canvas.clear_background_color) : 0))"""
        return self.page.evaluate(script, socket_type)

    def queue_graph(self):
        self.page.evaluate("app.queuePrompt(0)")

    def run_graph(self):
        """Queue a valid graph, and wait until it has ended."""
        self.last_prompt_id = self.page.evaluate(RUN_SCRIPT)

    def choose_files(self, button, path):
        with self.page.expect_file_chooser() as chooser:
            button.click()
        chooser.value.set_files(path)

    def download_file(self, link, directory):
        with self.page.expect_download() as download:
            link.click()
        download.value.save_as(path := directory / download.value.suggested_filename)
        return path

    def close_dialog(self):
        self.page.locator("dialog.vdc").get_by_role("button", name="Close").click()


def read_mean_color(image):
    """Return the mean RGB of the pixels that an <img> locator shows, in 0..255."""
    expect(image).to_be_visible()
    return image.evaluate(
        """async image => {
            await image.decode()
            const context = new OffscreenCanvas(16, 16).getContext("2d")
            context.drawImage(image, 0, 0, 16, 16)
            const { data } = context.getImageData(0, 0, 16, 16)
            const sums = [0, 0, 0, 0]
            data.forEach((value, index) => sums[index % 4] += value)
            return sums.slice(0, 3).map(sum => sum / 256)
        }"""
    )


def measure_text_contrast(text):
    """Return the contrast of the locator `text` with its panel."""
    return text.evaluate(
        f"""element => ({CONTRAST_FUNCTION})(
            getComputedStyle(element).color,
            getComputedStyle(element.closest(".vdc-body")).backgroundColor)"""
    )
