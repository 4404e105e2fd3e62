// Shows the image that Sample Picture has selected.
import { createElement } from "./dom.js";
import { addContentWidget } from "./panel.js";
import { findWidget, runAfter } from "./widgets.js";

export function addSampleImage(node) {
  const widget = findWidget(node, "picture");
  const image = createElement("img", { className: "vdc-sample", alt: "Sample" });
  const updateImage = () => {
    image.src = new URL(`../samples/${encodeURIComponent(widget.value)}`, import.meta.url);
  };
  addContentWidget(node, image, { minHeight: 80, height: 160, width: 240 });
  runAfter(widget, "callback", updateImage);
  runAfter(node, "onConfigure", updateImage);
  updateImage();
}
