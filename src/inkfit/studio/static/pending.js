// Text of the Read page that the server has not saved yet, stored in the browser to survive a reload.
import { getStorage } from "./i18n.js";
import { state } from "./store.js";

const records = getStorage() ?? {}; // in memory if the browser blocks storage
let sequenceNumber = 0;

// A studio of another directory may use the same port later.
const getKey = (type) => JSON.stringify([type, state?.directory]);

// Queues a confirmed correction. Each has its own key, so that tabs cannot overwrite each other's.
export function addPending(correction) {
  const key = `${getKey("correction")} ${Date.now()} ${String(sequenceNumber++).padStart(9, "0")}`;
  records[key] = JSON.stringify({ ...correction, key });
}

// Returns the queued corrections, the oldest first.
export function listPending() {
  const keys = Object.keys(records).filter((key) => key.startsWith(getKey("correction")));
  return keys.sort().map((key) => JSON.parse(records[key]));
}

export const deletePending = ({ key }) => delete records[key];

// A draft is text that was typed but not confirmed.
export const saveDraft = (draft) => (records[getKey("draft")] = JSON.stringify(draft));
export const loadDraft = () => JSON.parse(records[getKey("draft")] ?? null);
export const deleteDraft = () => delete records[getKey("draft")];
