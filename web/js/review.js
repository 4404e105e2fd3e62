// Edit Folder's results: before beside after, in pages, and a link to their archive.
import { createButton, createDownloadLink, createElement, openDialog } from "./dom.js";
import { buildUrl, formatRoute, requestJson } from "./requests.js";

const PAGE_SIZE = 6;

/** Return the elements that list the results in the output `directories`, under `summary`. */
export function createReview(directories, summary) {
  const query = directories.map((directory) => ["directory", directory]);
  const bar = createElement("div", { className: "vdc-review-bar" });
  const list = createElement("div", { className: "vdc-review" });
  const showEntries = (entries) => {
    const pager = createPager(entries.length, PAGE_SIZE, (start, end) => {
      const createItem = (entry, offset) => {
        const onclick = () => openViewer(entries, start + offset);
        return Object.assign(createPair(entry, "small"), { onclick, title: "Click to enlarge" });
      };
      const isFirstRender = !list.hasChildNodes();
      list.replaceChildren(...entries.slice(start, end).map(createItem));
      const body = list.parentElement;
      if (body && !isFirstRender) body.scrollTop = list.offsetTop - bar.offsetHeight;
    });
    bar.append(pager.element, createDownloadLink(buildUrl("/vdc/review/archive", query), "Download all"));
  };
  const showError = (message) => list.append(createElement("div", { className: "vdc-error" }, message));
  requestJson(formatRoute("/vdc/review", query)).then(
    (entries) => (entries.length ? showEntries(entries) : showError("The results were moved or deleted.")),
    (error) => showError(error.message),
  );
  return [bar, summary, list];
}

/** Return buttons that call `showRange(start, end)`, first for the page at `initialStart`. */
function createPager(itemCount, pageSize, showRange, initialStart = 0) {
  let start = initialStart;
  const label = createElement("span");
  const previous = createButton("‹", () => turnPage(-1), { ariaLabel: "Previous" });
  const next = createButton("›", () => turnPage(1), { ariaLabel: "Next" });
  function turnPage(step) {
    if (start + step * pageSize < 0 || start + step * pageSize >= itemCount) return;
    start += step * pageSize;
    const end = Math.min(start + pageSize, itemCount);
    label.textContent = `${end - start > 1 ? `${start + 1}–` : ""}${end} of ${itemCount}`;
    // A disabled button would lose the focus, and with it the viewer's arrow keys.
    previous.ariaDisabled = String(start === 0);
    next.ariaDisabled = String(end === itemCount);
    showRange(start, end);
  }
  turnPage(0);
  return { element: createElement("nav", { className: "vdc-pager" }, previous, label, next), turnPage };
}

function createPair({ directory, id, name, warnings }, size) {
  const images = ["before", "after"].map((side) => {
    const src = buildUrl("/vdc/review/image", { directory, id, side, size });
    const image = createElement("img", { src, alt: `${name}, ${side}` });
    image.onerror = () => image.replaceWith(createElement("span", {}, `The ${side} image is unavailable.`));
    return image;
  });
  const caption = createElement(
    "figcaption",
    {},
    createElement("bdi", { className: "vdc-name" }, name),
    ...warnings.map((warning) => createElement("div", { className: "vdc-warning" }, warning)),
  );
  return createElement("figure", { className: "vdc-pair" }, caption, ...images);
}

function openViewer(entries, index) {
  let pair = createElement("figure");
  const dialog = openDialog("Before and after", "vdc-viewer", pair);
  const showEntry = (start) => pair.replaceWith((pair = createPair(entries[start], "large")));
  const pager = createPager(entries.length, 1, showEntry, index);
  dialog.querySelector("h2").after(pager.element);
  dialog.addEventListener("keydown", ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) pager.turnPage(step);
  });
}
