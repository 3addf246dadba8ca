// The client of the server's API, and the page's only copy of the server's state.
import { createElement } from "./dom.js";
import { createMessage, localize, translate } from "./i18n.js";
import { clearStaleErrors, showError, showNotice } from "./toast.js";
import { getToken } from "./token.js";

const listeners = [];
let actionQueue = Promise.resolve();

export let state;
export let pendingActionCount = 0;

export const encodeJson = (value) => new Blob([JSON.stringify(value)], { type: "application/json" });

// An image element cannot send a header, so its URL contains the token.
export const getImageUrl = (route, query) => `api/${route}?${new URLSearchParams({ ...query, token: getToken() })}`;

// Browsers reuse a loaded image with the same URL, so `version` identifies the file at that path.
export function createThumbnail(example, version) {
  return createElement("img", { src: getImageUrl("example", { example, version }), alt: "", loading: "lazy", draggable: false });
}

// Returns the response's JSON or blob, or throws an error that is also a translatable message.
// The error has the `status` and JSON `payload` of the response, if there was one.
export async function sendRequest(method, route, query = {}, body) {
  const fail = (message, details) => Promise.reject(Object.assign(new Error(localize(message)), message, details));
  // `fetch` would report these two failures as a lost connection.
  if (body?.size > state?.max_upload_bytes)
    return fail(createMessage("studio.ui.too_large", { megabytes: state.max_upload_bytes >> 20 }));
  if (body instanceof File) body = await body.arrayBuffer().catch(() => fail(createMessage("studio.ui.cannot_open")));
  const values = Object.entries(query).filter(([, value]) => value != null);
  const url = `${route.startsWith("/") ? "" : "api/"}${route}?${new URLSearchParams(values)}`;
  const headers = { Authorization: `token ${getToken()}` };
  const response = await fetch(url, { method, body, headers }).catch(() => fail(createMessage("studio.ui.offline")));
  const payload = await (response.headers.get("content-type") === "application/json" ? response.json() : response.blob());
  if (response.ok) return payload;
  const details = { status: response.status, payload };
  return fail(payload.translations ? payload : createMessage("studio.ui.server_failed", { status: response.status }), details);
}

// Like `sendRequest`, but shows an error and returns null instead of throwing.
export async function requestOrReport(method, route, query, body, fileName = body?.name) {
  try {
    const payload = await sendRequest(method, route, query, body);
    if (method === "POST") clearStaleErrors();
    return payload;
  } catch (error) {
    showError(fileName ? createMessage("studio.ui.file_error", { name: fileName, reason: error }) : error);
    return null;
  }
}

export const onState = (listener) => listeners.push(listener);

export const notifyStateListeners = () => state && listeners.forEach((listener) => listener());

// Actions run in the user's order, so that training has every example that was added before it.
export function enqueue(action) {
  pendingActionCount += 1;
  const result = actionQueue.then(action).finally(() => {
    pendingActionCount -= 1;
    notifyStateListeners();
  });
  actionQueue = result.catch(reportError);
  return result;
}

// Stores the state that `route` responds with, and announces the change. Call it inside `enqueue`.
export async function updateState(method, route, query, body) {
  const payload = await requestOrReport(method, route, query, body);
  if (!payload) return false;
  const isNewChange = state && payload.last_change && payload.last_change.time !== state.last_change?.time;
  state = payload;
  if (state.undone) showNotice(translate("studio.ui.undone", { change: describeChange(state.undone) }));
  else if (state.saved)
    showNotice(translate("studio.ui.example_saved", { name: state.last_change.names[0], path: state.saved }), undoChange);
  else if (isNewChange) showNotice(describeChange(state.last_change), undoChange);
  return true;
}

export function describeChange({ action, names, count }) {
  const examples = translate("studio.ui.example_count", { count });
  let [name, target] = names;
  if (action === "added")
    name = names.length > 5 ? translate("studio.ui.class_count", { count: names.length }) : names.join(", ");
  return translate(`studio.ui.change.${action.replace("Class", "_class")}`, { examples, name, target });
}

export const refreshState = () => enqueue(() => updateState("GET", "state"));

export const applyChange = (route, query, body) => enqueue(() => updateState("POST", route, query, body));

// Without `name`, the examples are removed.
export const moveExamples = (examples, name) => applyChange("move-examples", { name }, encodeJson(examples));

export const undoChange = () => applyChange("undo");
