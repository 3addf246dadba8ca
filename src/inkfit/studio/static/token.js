// The server's token. Local storage is separate for each port, and shared by that port's tabs.
import { getStorage } from "./i18n.js";

const url = new URL(location);
const urlToken = url.searchParams.get("token");

async function isValidToken(token) {
  const response = await fetch(`api/training?${new URLSearchParams({ token })}`).catch(() => null);
  return Boolean(response?.ok);
}

// An expired token from the browser's history must not replace a valid one.
if (urlToken && getStorage()) {
  if (await isValidToken(urlToken)) getStorage().setItem("token", urlToken);
  url.searchParams.delete("token");
  history.replaceState(null, "", url);
}

export const getToken = () => getStorage()?.getItem("token") ?? urlToken ?? "";

// Calls `listener` when another tab receives the token of a restarted server.
export const onTokenChange = (listener) => addEventListener("storage", ({ key }) => key === "token" && listener());
