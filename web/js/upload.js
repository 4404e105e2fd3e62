// Sends a directory to ComfyUI's input directory, in chunks that fit its upload size limit.
import { RequestError, formatRoute, requestJson } from "./requests.js";

const RETRY_DELAYS_MS = [500, 2000, 5000];

/**
 * Upload the `files` of a directory chooser. Calls `onProgress({ fileIndex, fileCount, fraction })`.
 * After a failure, or an abort by `signal`, nothing remains on the server.
 */
export async function uploadDirectory(files, onProgress, signal) {
  if (!files.length) throw new Error("The folder is empty: choose one that holds images.");
  const [name] = files[0].webkitRelativePath.split("/");
  const manifest = files.map((file) => ({ path: file.webkitRelativePath.slice(name.length + 1), size: file.size }));
  const body = JSON.stringify({ name, files: manifest });
  const upload = await requestJson("/vdc/uploads", { method: "POST", body });
  const route = `/vdc/uploads/${upload.id}`;
  const fileCount = upload.acceptedIndices.length;
  const totalBytes = upload.acceptedIndices.reduce((sum, index) => sum + files[index].size, 0);
  let sentBytes = 0;
  const discardUpload = () => requestJson(route, { method: "DELETE", keepalive: true }).catch(() => {});
  window.addEventListener("pagehide", discardUpload);
  try {
    for (const [fileIndex, index] of upload.acceptedIndices.entries()) {
      // An empty file still needs one request.
      for (let offset = 0; offset < (files[index].size || 1); offset += upload.chunkBytes) {
        signal.throwIfAborted();
        onProgress({ fileIndex, fileCount, fraction: sentBytes / (totalBytes || 1) });
        const chunk = await files[index].slice(offset, offset + upload.chunkBytes).arrayBuffer();
        await sendChunk(formatRoute(route, { index, offset }), chunk);
        sentBytes += chunk.byteLength;
      }
    }
    signal.throwIfAborted();
    return { ...upload, fileCount, ...(await requestJson(route, { method: "POST" })) };
  } catch (error) {
    await discardUpload();
    throw error;
  } finally {
    window.removeEventListener("pagehide", discardUpload);
  }
}

/** The request is never aborted, so that no write can follow the upload's removal. */
async function sendChunk(route, body) {
  for (const delayMs of [...RETRY_DELAYS_MS, null]) {
    try {
      return await requestJson(route, { method: "PUT", body });
    } catch (error) {
      if (error instanceof RequestError || delayMs === null) throw error;
      await new Promise((resolve) => setTimeout(resolve, delayMs));
    }
  }
}
