// Loads the style sheet, and colours the pack's socket types.
import { app } from "../../../scripts/app.js";
import { createElement } from "./dom.js";

// Mid-tones, with a contrast of 3:1 or more on both the dark and the light canvas.
const SOCKET_COLORS = {
  VISUAL_CONDITION: "#cc3189",
  VDC_SETTINGS: "#0b7f7f",
  GRID_LAYOUT: "#b35a00",
  VISUAL_PROMPT_MODEL: "#8358d9",
};

export function addTheme() {
  document.head.append(createElement("link", { rel: "stylesheet", href: new URL("vdc.css", import.meta.url) }));
  for (const [type, defaultColor] of Object.entries(SOCKET_COLORS)) {
    document.head.append(createElement("style", {}, `:root { --color-datatype-${type}: ${defaultColor} }`));
    for (const colors of [LGraphCanvas.link_type_colors, app.canvas.default_connection_color_byType]) {
      // Loading a palette assigns "" to each type that it lacks.
      let color = colors[type];
      const accessors = { get: () => color || defaultColor, set: (value) => (color = value) };
      Object.defineProperty(colors, type, { ...accessors, enumerable: true, configurable: true });
    }
  }
}
