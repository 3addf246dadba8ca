// Answers from the network, so that a new export is used at once, or else from the cache that storage.js fills.
const NETWORK_TIMEOUT_MILLISECONDS = 5000;

async function findCached(request) {
  const url = new URL(request.url);
  url.pathname = url.pathname.replace(/\/$/, "/index.html");
  const options = { cacheName: `inkfit ${registration.scope}`, ignoreSearch: !url.searchParams.has("v") };
  return caches.match(url, { ...options, ignoreVary: true });
}

async function fetchWithFallback(request) {
  const cached = await findCached(request).catch(() => null);
  if (!cached) return fetch(request);
  const timeout = new Promise((resolve) => setTimeout(resolve, NETWORK_TIMEOUT_MILLISECONDS));
  const options = request.mode === "navigate" ? { cache: "no-cache" } : {};
  const response = await Promise.race([fetch(request, options).catch(() => null), timeout]);
  if (response && response.status < 500) return response;
  // A copy, because a navigation rejects a response that followed a redirect, as some hosts send for index.html.
  return new Response(await cached.blob(), cached);
}

addEventListener("fetch", (event) => {
  const { method, url } = event.request;
  if (method === "GET" && url.startsWith(registration.scope)) event.respondWith(fetchWithFallback(event.request));
});
