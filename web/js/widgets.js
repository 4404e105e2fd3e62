// Helpers for LiteGraph's nodes and widgets.
import { app } from "../../../scripts/app.js";

/** Call `action` after each call of `owner[method]`, with the same arguments. */
export function runAfter(owner, method, action) {
  const original = owner[method];
  owner[method] = function (...args) {
    const result = original?.apply(this, args);
    action(...args);
    return result;
  };
}

export function findWidget(node, name) {
  return node.widgets.find((widget) => widget.name === name);
}

export function isInputLinked(node, name) {
  return node.isInputConnected(node.findInputSlot(name));
}

/** Set a widget as the user would, so that the change is drawn, saved and can be undone. */
export function setWidgetValue(node, name, value) {
  const widget = findWidget(node, name);
  app.canvas.emitBeforeChange();
  widget.value = value;
  widget.callback?.(value);
  node.setDirtyCanvas(true, true);
  app.canvas.emitAfterChange();
}

export function getActiveWorkflow() {
  return app.extensionManager.workflow.activeWorkflow;
}

/** Return the node with an execution id such as "7:3": node 3 in the subgraph of node 7. */
export function findNode(executionId) {
  let [graph, node] = [app.graph.rootGraph, null];
  for (const id of executionId.split(":")) {
    node = graph?.getNodeById(id);
    graph = node?.subgraph;
  }
  return node;
}

/** Return the nodes of the open workflow, with those of its subgraphs. */
export function listNodes() {
  const root = app.graph.rootGraph;
  return [root, ...root.subgraphs.values()].flatMap((graph) => graph.nodes);
}
