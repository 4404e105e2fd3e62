// Registers the extension, and says which nodes get which panel.
import { app } from "../../../scripts/app.js";
import { ConditionPanel } from "./condition_input.js";
import { addDirectoryButtons } from "./directory_input.js";
import { Panel } from "./panel.js";
import { adoptOutputs, observeRuns, refreshPanels } from "./run_events.js";
import { addSampleImage } from "./sample.js";
import { addTheme } from "./theme.js";
import { findWidget } from "./widgets.js";

const TEXT = { minHeight: 56, height: 80, placeholder: "Messages appear here." };
const IMAGE = { minHeight: 110, height: 260, width: 340, placeholder: "The result appears here." };
const PAIR_INPUTS = { before_folder: "befores", after_folder: "afters" };
// Vue nodes have taller rows, and a button that expands these.
const advancedInputs = ["inversion_correction", "format", "long_edge", "color_space", "metadata", "name_suffix"];
const LAYOUTS = {
  VDCAdjustEdit: TEXT,
  VDCApplyEdit: TEXT,
  VDCCompareEdits: IMAGE,
  VDCEditFolder: { ...IMAGE, minHeight: 170, width: 400, directoryInputs: { folder: "folder" }, advancedInputs },
  VDCEditVideo: IMAGE,
  VDCExportLUT: TEXT,
  VDCInversionCorrection: TEXT,
  VDCLearnCondition: IMAGE,
  VDCLearnFolder: { ...IMAGE, minHeight: 170, height: 300, directoryInputs: PAIR_INPUTS },
  VDCLoadCondition: { ...IMAGE, PanelClass: ConditionPanel, placeholder: "" },
  VDCLoadPairs: { ...TEXT, minHeight: 120, height: 150, directoryInputs: PAIR_INPUTS },
  VDCRestoreFullSize: TEXT,
  VDCSaveCondition: TEXT,
  VDCScore: TEXT,
  VDCStackEdits: TEXT,
  VDCSteeredSample: TEXT,
};

function addPanel(node, { PanelClass = Panel, directoryInputs = {}, advancedInputs = [], ...layout }) {
  for (const name of advancedInputs) findWidget(node, name).options.advanced = true;
  node.vdcPanel = new PanelClass(node, layout);
  for (const [name, noun] of Object.entries(directoryInputs)) addDirectoryButtons(node, name, noun);
}

app.registerExtension({
  name: "VDC",
  setup() {
    addTheme();
    observeRuns();
  },
  nodeCreated(node) {
    if (node.comfyClass in LAYOUTS) addPanel(node, LAYOUTS[node.comfyClass]);
    if (node.comfyClass === "VDCSamplePicture") addSampleImage(node);
  },
  afterConfigureGraph: refreshPanels,
  onNodeOutputsUpdated: adoptOutputs,
});
