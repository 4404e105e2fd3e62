// Buttons that fill a folder input from a list or by an upload. The input itself stays a string,
// so that typed and linked values work.
import { chooseFiles, createButton, createElement, formatCount, openDialog } from "./dom.js";
import { requestJson } from "./requests.js";
import { resetNode } from "./run_events.js";
import { uploadDirectory } from "./upload.js";
import { findWidget, isInputLinked, runAfter, setWidgetValue } from "./widgets.js";

const MAX_LISTED_NAME_COUNT = 3;

/** Add a row of buttons for the input `inputName`. `noun` names its directory in their labels. */
export function addDirectoryButtons(node, inputName, noun) {
  const selectDirectory = (name) => {
    setWidgetValue(node, inputName, name);
    resetNode(node);
  };
  const buttons = [
    createButton(`Choose ${noun}`, () => openDirectoryList(noun, findWidget(node, inputName).value, selectDirectory)),
    createButton(`Upload ${noun}`, () =>
      chooseFiles({ webkitdirectory: true }, (files) => openUploadDialog(files, selectDirectory)),
    ),
  ];
  node.vdcPanel.toolbar.append(...buttons);
  const updateButtons = () => {
    for (const button of buttons) button.disabled = isInputLinked(node, inputName);
  };
  runAfter(node, "onConnectionsChange", () => queueMicrotask(updateButtons));
}

async function openDirectoryList(noun, currentName, onSelect) {
  const filter = createElement("input", { type: "search", placeholder: "Filter", autofocus: true });
  const list = createElement("div", { className: "vdc-list" }, "Reading ComfyUI's input folder…");
  const dialog = openDialog(`Choose ${noun}`, "vdc-form", filter, list);
  const createRow = ({ name, imageCount }) => {
    const row = createButton(createElement("bdi", {}, name), () => {
      dialog.close();
      onSelect(name);
    });
    row.append(createElement("span", {}, formatCount(imageCount, "image")));
    return Object.assign(row, { ariaCurrent: String(name === currentName) });
  };
  try {
    const directories = await requestJson("/vdc/directories");
    filter.oninput = () => {
      const text = filter.value.toLowerCase();
      list.replaceChildren(...directories.filter(({ name }) => name.toLowerCase().includes(text)).map(createRow));
    };
    filter.oninput();
  } catch (error) {
    list.replaceChildren(createElement("div", { className: "vdc-error" }, error.message));
  }
}

/** The dialog is modal, so the node cannot be rebuilt, or run on its old value, meanwhile. */
async function openUploadDialog(files, onUploaded) {
  const controller = new AbortController();
  const status = createElement("div", { className: "vdc-status", role: "status" }, "Preparing…");
  const bar = createElement("progress", { value: 0 });
  const dialog = openDialog("Upload", "vdc-form", status, bar);
  dialog.closedBy = "closerequest"; // a stray click must not cancel a long upload
  const closeButton = Object.assign(dialog.querySelector("button"), { textContent: "Cancel" });
  dialog.addEventListener("close", () => controller.abort());
  const showProgress = ({ fileIndex, fileCount, fraction }) => {
    status.textContent = `Uploading file ${fileIndex + 1} of ${fileCount}`;
    bar.value = fraction;
  };
  try {
    const upload = await uploadDirectory(files, showProgress, controller.signal);
    onUploaded(upload.name);
    status.textContent = describeUpload(upload);
  } catch (error) {
    status.classList.add("vdc-error");
    status.textContent = `The upload failed, and no folder was added.\n${error.message}`;
  }
  bar.remove();
  closeButton.textContent = "Close";
}

function describeUpload({ name, isDuplicate, fileCount, renamedCount, skippedNames }) {
  const count = formatCount(fileCount, "file");
  const lines = [isDuplicate ? `"${name}" already holds the same ${count}.` : `Uploaded ${count} to "${name}".`];
  if (renamedCount) lines.push(`Renamed ${formatCount(renamedCount, "file")}, for names that every system allows.`);
  if (skippedNames.length) {
    const names = skippedNames.slice(0, MAX_LISTED_NAME_COUNT).join(", ");
    const ending = skippedNames.length > MAX_LISTED_NAME_COUNT ? ", …" : "";
    lines.push(`Left out ${formatCount(skippedNames.length, "file")} of other types: ${names}${ending}`);
  }
  return lines.join("\n");
}
