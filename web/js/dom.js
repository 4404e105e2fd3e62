// DOM helpers. Strings are always set as text, since names and summaries come from users' files.

/** Create an element. String `children` become text nodes, and falsy ones are left out. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export function createButton(label, onclick, properties = {}) {
  return createElement("button", { type: "button", onclick, ...properties }, label);
}

/** Without a `fileName`, the browser takes it from the response. */
export function createDownloadLink(href, label = "Download", fileName = "") {
  return createElement("a", { className: "vdc-download", href, download: fileName }, label);
}

/** Open a modal dialog with `children` under a title bar. It is removed when closed. */
export function openDialog(title, className, ...children) {
  const closeButton = createButton("Close", () => dialog.close());
  const header = createElement("header", {}, createElement("h2", {}, title), closeButton);
  const dialog = createElement("dialog", { className: `vdc vdc-dialog ${className}` }, header, ...children);
  dialog.ariaLabel = title;
  dialog.addEventListener("close", () => dialog.remove());
  dialog.closedBy = "any";
  dialog.addEventListener("keydown", (event) => event.stopPropagation()); // the graph's shortcuts
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Open the browser's file chooser, and pass the chosen files to `onChoose`. */
export function chooseFiles(properties, onChoose) {
  const input = createElement("input", { type: "file", ...properties });
  input.onchange = () => onChoose([...input.files]);
  input.click();
}

export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
