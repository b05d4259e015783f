// Sends the files of a model or a bundle, with progress.

import { UNREACHABLE, csrfHeader, problemText } from "../requests.js";

// To a browser, a file that it cannot read looks like a network that is down.
export async function requireReadable(files) {
  for (const { path, file } of files) {
    await file.slice(0, 1).arrayBuffer().catch(() => {
      throw new Error(`${path} has changed or cannot be read. Choose it again.`);
    });
  }
}

// Gives the version, and whether it is new. Once `onSent` is called, an abort comes too late.
export function send(url, { models, data }, { signal, onProgress, onSent }) {
  const body = new FormData();
  for (const { path, file } of models) body.append("model", file, path);
  for (const { path, file } of data) body.append("data", file, path);
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const request = new XMLHttpRequest(); // fetch tells nothing of an upload's progress.
    request.open("POST", url);
    for (const header of Object.entries(csrfHeader)) request.setRequestHeader(...header);
    request.upload.onprogress = ({ loaded, total }) => (loaded < total ? onProgress(loaded / total) : onSent());
    request.onload = ({ target: { status, responseText } }) => {
      if (status >= 300) reject(new Error(problemText(status, responseText)));
      else resolve({ version: JSON.parse(responseText), isNew: status !== 200 });
    };
    request.onerror = () => reject(new Error(`${UNREACHABLE} It may have refused a file this large.`));
    request.onabort = () => reject(signal.reason);
    signal.addEventListener("abort", () => request.abort());
    request.send(body);
  });
}
