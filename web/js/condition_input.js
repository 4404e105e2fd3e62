// Load Visual Condition's panel: an upload button, and the chosen edit's preview without a run.
import { chooseFiles, createButton } from "./dom.js";
import { Panel, createImage, createText } from "./panel.js";
import { formatRoute, requestJson } from "./requests.js";
import { resetNode } from "./run_events.js";
import { findWidget, isInputLinked, runAfter, setWidgetValue } from "./widgets.js";

const INPUT_NAME = "condition_name";
// Save Visual Condition never writes here, so a saved edit cannot shadow an upload.
const UPLOAD_DIRECTORY = "[uploaded]";

export class ConditionPanel extends Panel {
  #node;
  #preview = null; // the name that is shown, and the run's output at that time

  constructor(node, layout) {
    super(node, layout);
    this.#node = node;
    const accept = ".safetensors,.cube,.npy";
    const onclick = () => chooseFiles({ accept }, ([file]) => file && this.#uploadFile(file));
    this.toolbar.append(createButton("Upload an edit", onclick));
    runAfter(findWidget(node, INPUT_NAME), "callback", () => queueMicrotask(() => resetNode(node)));
  }

  showState(state) {
    const name = findWidget(this.#node, INPUT_NAME).value;
    if (state.error || !name || isInputLinked(this.#node, INPUT_NAME)) {
      if (this.#preview) this.showContent();
      this.#preview = null;
      super.showState(state);
    } else if (name !== this.#preview?.name || (state.output && state.output !== this.#preview.output)) {
      super.showState({});
      this.#showPreview({ name, output: state.output }); // a run may have read a replaced file
    }
  }

  async #showPreview(preview) {
    if (preview.name !== this.#preview?.name) this.showContent();
    this.#preview = preview;
    try {
      const { summary, imageUrl } = await requestJson(formatRoute("/vdc/condition", { name: preview.name }));
      if (preview === this.#preview) this.showContent(imageUrl && createImage(imageUrl), createText([summary]));
    } catch (error) {
      if (preview === this.#preview) this.showError(error.message);
    }
  }

  async #uploadFile(file) {
    const body = new FormData();
    body.append("image", file);
    body.append("subfolder", `visual_conditions/${UPLOAD_DIRECTORY}`);
    try {
      const name = `${UPLOAD_DIRECTORY}/${(await requestJson("/upload/image", { method: "POST", body })).name}`;
      const { options } = findWidget(this.#node, INPUT_NAME);
      if (!options.values.includes(name)) options.values.push(name); // shared with later nodes
      options.values = [...options.values]; // Vue nodes observe only an assignment
      this.#preview = null;
      setWidgetValue(this.#node, INPUT_NAME, name);
    } catch (error) {
      this.showError(`${file.name} was not uploaded. ${error.message}`);
    }
  }
}
