// The area under a node's widgets that shows its results. It scrolls, so a run resizes no node.
import { createDownloadLink, createElement, openDialog } from "./dom.js";
import { buildUrl } from "./requests.js";
import { createReview } from "./review.js";

const DEFAULT_WIDTH = 300;

/** Add `content` in the node's spare height: `minHeight` at least, `height` on a new node. */
export function addContentWidget(node, content, { minHeight, height = minHeight, width = DEFAULT_WIDTH }) {
  const frame = createElement("div", { className: "vdc vdc-frame" }, content);
  frame.style.setProperty("--vdc-min-height", `${minHeight}px`);
  const options = { serialize: false, hideOnZoom: false, margin: 6, getMinHeight: () => minHeight };
  // Added last and never serialized, so that the other widgets' saved values keep their indices.
  node.addDOMWidget("vdc_panel", "vdc_panel", frame, options).serialize = false;
  const [minNodeWidth, minNodeHeight] = node.computeSize();
  node.setSize([Math.max(minNodeWidth, width), minNodeHeight + height - minHeight]);
}

export class Panel {
  #shown = [];

  constructor(node, layout) {
    this.toolbar = createElement("div", { className: "vdc-toolbar" });
    this.body = createElement("div", { className: "vdc-body", tabIndex: 0 });
    this.body.dataset.captureWheel = "true"; // otherwise, in Vue nodes the wheel zooms the graph
    this.body.dataset.placeholder = layout.placeholder ?? "";
    const content = createElement("div", { className: "vdc-panel" }, this.toolbar, this.body);
    addContentWidget(node, content, layout);
    // The host would add its own preview under the panel, and enlarge the node for it.
    node.hideOutputImages = true;
    node.onDrawBackground = () => {};
  }

  /** Show a node state of run_state.js. An unchanged one keeps its scroll position and page. */
  showState({ error, progress, output, isRestored }) {
    if ([error, progress, output].every((value, index) => value === this.#shown[index])) return;
    this.#shown = [error, progress, output];
    if (error) this.showError(error);
    else if (progress) this.showProgress(progress);
    else if (output) this.showOutput(output, isRestored);
    else this.showContent();
  }

  showContent(...elements) {
    this.body.replaceChildren(...elements.filter(Boolean));
  }

  showError(message) {
    this.showContent(createElement("div", { className: "vdc-words vdc-error", role: "alert" }, message));
  }

  showProgress({ text, fraction, image_url }) {
    this.showContent(
      createElement("div", { className: "vdc-progress" }, text, createElement("progress", { value: fraction })),
      image_url && createImage(image_url),
    );
  }

  showOutput({ text = [], images = [], animated, download = [], review }, isRestored) {
    const lines = isRestored ? ["From an earlier run:", ...text] : text;
    if (review?.length) return this.showContent(...createReview(review, createText(lines)));
    this.showContent(
      ...download.map((file) => createDownloadLink(buildUrl("/vdc/download", file))),
      ...images.flatMap((file) => (animated?.[0] ? createVideo(file) : createImage(buildUrl("/view", file)))),
      createText(lines),
    );
  }
}

export function createText(lines) {
  return lines.length > 0 && createElement("div", { className: "vdc-words" }, lines.join("\n"));
}

export function createImage(src) {
  const onclick = () => openDialog("Preview", "vdc-viewer", createElement("img", { src, alt: "Preview" }));
  return createElement("img", { className: "vdc-preview", src, alt: "Preview", title: "Click to enlarge", onclick });
}

/** The link is for formats that the browser cannot play. */
function createVideo(file) {
  const src = buildUrl("/view", file);
  const video = createElement("video", { className: "vdc-preview", src, controls: true, loop: true });
  return [createDownloadLink(src, "Download", file.filename), video];
}
