// Routes the server's messages to the workflow that queued the prompt, whichever tab is open.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { getRunState } from "./run_state.js";
import { findNode, getActiveWorkflow, listNodes } from "./widgets.js";

const IDLE = { output: undefined, error: undefined, progress: undefined, isRestored: false };
const pendingRequests = new Set();

const HANDLERS = {
  executing(run, { node }) {
    run.updateNode(node, IDLE);
  },
  "vdc.progress"(run, { node, ...progress }) {
    run.updateNode(node, { ...IDLE, progress: { ...run.nodes.get(node)?.progress, ...progress } });
  },
  executed(run, { node, display_node, output }) {
    run.updateNode(String(display_node ?? node), { ...IDLE, output });
    if (output?.download || output?.review) run.saveToStorage();
  },
  progress_state(run, { nodes }) {
    for (const [id, { state }] of Object.entries(nodes)) {
      if (state === "finished") delete run.nodes.get(id)?.progress;
    }
  },
  execution_error(run, { prompt_id, node_id, exception_message }) {
    run.updateNode(String(node_id), { ...IDLE, error: exception_message.trim() });
    finishRun(run, { prompt_id });
  },
  execution_interrupted(run, { prompt_id, node_id }) {
    run.updateNode(String(node_id), { ...IDLE, error: "Cancelled." });
    finishRun(run, { prompt_id });
  },
  execution_success: finishRun,
};

function finishRun(run, { prompt_id }) {
  run.removePrompt(prompt_id);
  run.clearField("progress");
  run.saveToStorage();
}

/** Show the open workflow's state in its panels. */
export function refreshPanels() {
  const workflow = getActiveWorkflow();
  if (!workflow || workflow.activeState?.id !== app.graph.rootGraph.id) return; // a tab is loading
  const run = getRunState(workflow);
  if (run.storedPath !== workflow.path) run.saveToStorage(); // the workflow was saved or renamed
  // A subgraph's instances share its nodes, which show the latest state.
  const states = new Map([...run.nodes].map(([id, state]) => [findNode(id), state]));
  for (const node of listNodes()) {
    const state = states.get(node);
    const isOwn = state && (state.type ?? node.comfyClass) === node.comfyClass;
    node.vdcPanel?.showState(isOwn ? state : {});
  }
}

/** Forget the error and the output of `node`, whose input has changed. */
export function resetNode(node) {
  const workflow = getActiveWorkflow();
  if (!workflow) return;
  for (const [id, state] of getRunState(workflow).nodes) {
    if (findNode(id) === node) Object.assign(state, IDLE);
  }
  refreshPanels();
}

/** Take the outputs of a job that the user opened from the queue's history. */
export function adoptOutputs(outputs) {
  const workflow = getActiveWorkflow();
  if (!workflow) return;
  const run = getRunState(workflow);
  for (const [id, output] of Object.entries(outputs)) {
    if (!run.nodes.has(id)) run.updateNode(id, { output });
  }
  refreshPanels();
}

function dispatchMessage(type, detail) {
  const run = app.extensionManager.workflow.openWorkflows
    .filter((workflow) => workflow?.activeState)
    .map(getRunState)
    .find(({ promptIds }) => promptIds.includes(detail.prompt_id));
  if (!run) return false;
  HANDLERS[type](run, detail);
  refreshPanels();
  return true;
}

function receiveMessage(type, detail) {
  if (dispatchMessage(type, detail)) return;
  // A fast node can finish before the response that gives the prompt's id has arrived.
  for (const { messages } of pendingRequests) messages.push([type, detail]);
}

/** ComfyUI repeats a node's own message for each input, after that input's name. */
function formatValidationErrors(errors) {
  const lines = errors.map(({ type, message, details, extra_info }) =>
    type === "custom_validation_failed"
      ? details.replace(`${extra_info.input_name} - `, "")
      : `${message}: ${details}`,
  );
  return [...new Set(lines)].join("\n");
}

function recordResponse(run, prompt, { prompt_id, node_errors }) {
  run.clearField("error");
  for (const [id, { class_type }] of Object.entries(prompt)) {
    const isSameType = (run.nodes.get(id)?.type ?? class_type) === class_type;
    run.updateNode(id, { ...(isSameType ? {} : IDLE), type: class_type });
  }
  for (const [id, { errors }] of Object.entries(node_errors ?? {})) {
    run.updateNode(id, { error: formatValidationErrors(errors) });
  }
  if (prompt_id) run.addPrompt(prompt_id);
  run.saveToStorage();
  refreshPanels();
}

/** No event carries a queued prompt's workflow or its validation errors, so the call is wrapped. */
function observeQueueing() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (number, data, ...options) {
    const workflow = getActiveWorkflow();
    const hasOwnNode = Object.values(data.output).some(({ class_type }) => class_type?.startsWith("VDC"));
    if (!workflow || !hasOwnNode) return queuePrompt.call(this, number, data, ...options);
    const request = { run: getRunState(workflow), messages: [] };
    pendingRequests.add(request);
    try {
      const response = await queuePrompt.call(this, number, data, ...options);
      recordResponse(request.run, data.output, response);
      for (const [type, detail] of request.messages) {
        if (detail.prompt_id === response.prompt_id) dispatchMessage(type, detail);
      }
      return response;
    } catch (error) {
      if (error.response) recordResponse(request.run, data.output, error.response);
      throw error;
    } finally {
      pendingRequests.delete(request);
    }
  };
}

export function observeRuns() {
  observeQueueing();
  let runningPromptId;
  api.addEventListener("execution_start", ({ detail }) => (runningPromptId = detail.prompt_id));
  for (const type of Object.keys(HANDLERS)) {
    api.addEventListener(type, ({ detail }) => {
      // The frontend reduces the detail of "executing" to a node id.
      const message = type === "executing" ? { node: String(detail), prompt_id: runningPromptId } : detail;
      if (detail) receiveMessage(type, message);
    });
  }
  api.addEventListener("graphChanged", refreshPanels);
  app.extensionManager.workflow.$onAction(({ name, after }) => {
    if (["openWorkflow", "renameWorkflow", "saveWorkflow"].includes(name)) after(refreshPanels);
  });
}
