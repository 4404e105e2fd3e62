// Calls ComfyUI's server. The pack's own routes are in vdc/host/routes.py.
import { api } from "../../../scripts/api.js";

/** The server answered with an error, so repeating the request would not help. */
export class RequestError extends Error {}

export function formatRoute(path, query = {}) {
  return `${path}?${new URLSearchParams(query)}`;
}

export function buildUrl(path, query) {
  return api.apiURL(formatRoute(path, query));
}

export async function requestJson(route, options = {}) {
  const response = await api.fetchApi(route, { timeoutMs: null, ...options }); // uploads can be slow
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  throw new RequestError(error ?? `The server answered ${response.status} ${response.statusText}.`);
}
