// Downloading the model's files, and storing the site in the cache that service-worker.js reads offline.

// Sites share an origin's caches, so the name includes this site's directory.
const CACHE_NAME = `inkfit ${new URL(".", location.href)}`;

// The cache is missing at an http:// address, and a browser that blocks storage throws.
async function openCache() {
  try {
    return await caches.open(CACHE_NAME);
  } catch {
    return null;
  }
}

// fetch checks `integrity` before it yields any data, so the check follows the download, on a blob URL.
async function readVerified(response, integrity, onProgress) {
  if (!response.ok) throw new Error(`${response.url}: status ${response.status}`);
  const [reader, chunks] = [response.body.getReader(), []];
  let byteCount = 0;
  for (let chunk; (chunk = (await reader.read()).value); ) {
    chunks.push(chunk);
    onProgress((byteCount += chunk.length));
  }
  const blob = new Blob(chunks);
  const url = URL.createObjectURL(blob);
  await fetch(url, { integrity }).finally(() => URL.revokeObjectURL(url));
  return blob;
}

async function downloadFile({ url, integrity }, onProgress) {
  const read = (response) => readVerified(response, integrity, onProgress);
  try {
    return await read((await (await openCache())?.match(url)) ?? (await fetch(url)));
  } catch {
    // A response cached while the site was being uploaded fails the checksum, so retry from the server.
    return read(await fetch(url, { cache: "reload" }));
  }
}

// Returns a blob for each of `files`, by the same keys. `onProgress` receives the loaded and the total bytes.
export async function downloadFiles(files, onProgress) {
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const [byteCounts, totalBytes] = [[], sum(Object.values(files).map(({ size }) => size))];
  const entries = Object.entries(files).map(async ([key, file], index) => {
    const blob = await downloadFile(file, (byteCount) => {
      byteCounts[index] = byteCount;
      onProgress(sum(byteCounts), totalBytes);
    });
    return [key, blob];
  });
  return Object.fromEntries(await Promise.all(entries));
}

// Returns whether the site now works offline. The settings are replaced last, and the previous
// export is deleted only then, so an interrupted update leaves a complete site.
export async function storeSite(settings, blobs) {
  const cache = await openCache();
  if (!cache || !navigator.serviceWorker) return false;
  await navigator.serviceWorker.register("./service-worker.js");
  for (const [key, { url }] of Object.entries(settings.files)) {
    if (!(await cache.match(url))) await cache.put(url, new Response(blobs[key]));
  }
  await cache.addAll(settings.assets.map((url) => new Request(url, { cache: "no-cache" })));
  await cache.put("settings.json", new Response(JSON.stringify(settings)));
  const urls = ["settings.json", ...settings.assets, ...Object.values(settings.files).map(({ url }) => url)];
  const currentUrls = new Set(urls.map((url) => new URL(url, location.href).href));
  for (const request of await cache.keys()) if (!currentUrls.has(request.url)) await cache.delete(request);
  await navigator.serviceWorker.ready;
  return true;
}
