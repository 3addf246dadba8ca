// Reading the EXIF orientation of a WebP file, which most browsers ignore.

const ORIENTATION_TAG = 0x0112;

// The offset and byte order of the orientation's value in a TIFF structure at `start`, if it has one.
function findOrientationField(view, start) {
  const isLittleEndian = view.getUint8(start) === 0x49;
  const directory = start + view.getUint32(start + 4, isLittleEndian);
  for (let index = 0; index < view.getUint16(directory, isLittleEndian); index++) {
    const entry = directory + 2 + 12 * index;
    if (view.getUint16(entry, isLittleEndian) === ORIENTATION_TAG) return { offset: entry + 8, isLittleEndian };
  }
  return null;
}

// Returns the file with its orientation reset to 1, so that no browser applies it too, and the original orientation.
export async function extractWebpOrientation(file) {
  const decodeText = (bytes) => String.fromCharCode(...new Uint8Array(bytes));
  if (decodeText(await file.slice(8, 12).arrayBuffer()) !== "WEBP") return [file, 1];
  const view = new DataView(await file.arrayBuffer());
  const readName = (offset) => decodeText(view.buffer.slice(offset, offset + 4));
  try {
    let chunk = 12; // a name, a length, and the data padded to an even length
    while (readName(chunk) !== "EXIF") chunk += 8 + 2 * Math.ceil(view.getUint32(chunk + 4, true) / 2);
    const { offset, isLittleEndian } = findOrientationField(view, chunk + (readName(chunk + 8) === "Exif" ? 14 : 8));
    const orientation = view.getUint16(offset, isLittleEndian);
    view.setUint16(offset, 1, isLittleEndian);
    return [new Blob([view]), orientation];
  } catch {
    return [file, 1]; // the chunk or the tag is missing or truncated
  }
}
