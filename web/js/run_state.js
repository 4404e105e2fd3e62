// What each workflow's nodes last reported. Nodes cannot hold it: the frontend rebuilds them when
// the user switches tab or undoes, and ids repeat between workflows.

const STORAGE_KEY = "VDC.runs";
const MAX_STORED_WORKFLOW_COUNT = 30;
const MAX_STORED_LINE_COUNT = 20;
const MAX_PROMPT_ID_COUNT = 200; // a prompt that is removed from the queue sends no message
const states = new WeakMap();

/**
 * `nodes` maps an execution id to `{ type, output, error, progress, isRestored }`, oldest first.
 * Pending prompts' ids and outputs that link to files are stored in the browser, to outlast a reload.
 */
class RunState {
  constructor(workflow, graphId) {
    const stored = readStorage().find((each) => each.path === workflow.path && each.graphId === graphId);
    Object.assign(this, { workflow, graphId, promptIds: stored?.promptIds ?? [] });
    this.storedPath = workflow.path;
    this.nodes = new Map(stored?.nodes.map(([id, state]) => [id, { ...state, isRestored: true }]));
  }

  addPrompt(promptId) {
    this.promptIds = [...this.promptIds, promptId].slice(-MAX_PROMPT_ID_COUNT);
  }

  removePrompt(promptId) {
    this.promptIds = this.promptIds.filter((id) => id !== promptId);
  }

  updateNode(executionId, changes) {
    const state = { ...this.nodes.get(executionId), ...changes };
    this.nodes.delete(executionId);
    this.nodes.set(executionId, state);
  }

  clearField(name) {
    for (const state of this.nodes.values()) delete state[name];
  }

  saveToStorage() {
    const { workflow, graphId, promptIds } = this;
    const nodes = [...this.nodes]
      .filter(([, { output }]) => output?.download || output?.review)
      .map(([id, { type, output }]) => {
        const { text, download, review } = output;
        return [id, { type, output: { text: text.slice(0, MAX_STORED_LINE_COUNT), download, review } }];
      });
    const others = readStorage().filter(({ path }) => path !== workflow.path && path !== this.storedPath);
    const records = [{ path: workflow.path, graphId, promptIds, nodes }, ...others];
    this.storedPath = workflow.path;
    try {
      localStorage.setItem(STORAGE_KEY, JSON.stringify(records.slice(0, MAX_STORED_WORKFLOW_COUNT)));
    } catch (error) {
      console.warn("VDC cannot store its download links for the next page load.", error);
    }
  }
}

function readStorage() {
  return JSON.parse(localStorage.getItem(STORAGE_KEY) ?? "[]");
}

/** Return the state of a tab's `workflow`. It is reset when the tab gets another graph. */
export function getRunState(workflow) {
  const graphId = workflow.activeState?.id;
  if (!states.has(workflow) || (graphId && states.get(workflow).graphId !== graphId)) {
    states.set(workflow, new RunState(workflow, graphId));
  }
  return states.get(workflow);
}
