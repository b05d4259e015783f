// From what was dropped or chosen to the files that make up a model or a bundle. Each is a { path, file }.

const CHUNK_BYTES = 1 << 24;
const LONGEST_ENTRY = 4096;
// How protobuf writes the key of a tensor's external location. The value's length and the value follow.
const LOCATION_KEY = "\x0a\x08location\x12";
const KEY_TAG = 0x0a; // The first byte of both keys.
const EXTERNAL_DATA_TAG = 0x6a;
const TAG_BYTES = 3; // With the entry's length.
// The attribute in which an EPContext node keeps its compiled graph, or else that graph's path.
const COMPILED_GRAPH_KEY = "\x0a\x10ep_cache_context\x22";
const ARCHIVE = /\.(zip|tar|tgz|gz)$/i;
const PLAIN_STEM = /^(model|onnx)?$/i;

const baseName = (path) => path.split(/[/\\]/).pop().normalize();
export const folderOf = (path) => path.slice(0, path.lastIndexOf("/") + 1);
export const isOnnx = ({ path }) => /\.onnx$/i.test(path);
const isHidden = (path) => /(^|\/)(\.|__MACOSX\/)/.test(path);

export function chosenFiles(input) {
  const all = [...input.files].map((file) => ({ path: file.webkitRelativePath || file.name, file }));
  return all.filter(({ path }) => !isHidden(path.replace(/^[^/]*/, "")));
}

export async function droppedFiles(transfer) {
  // The items can be read only before the first wait.
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const dropped = items.map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
  const found = dropped.map(({ entry, file }) => (entry?.isDirectory ? filesIn(entry) : { path: file.name, file }));
  return (await Promise.all(found)).flat();
}

async function filesIn(folder) {
  const reader = folder.createReader();
  const nextEntries = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  const found = [];
  for (let entries = await nextEntries(); entries.length; entries = await nextEntries()) {
    for (const entry of entries.filter(({ name }) => !isHidden(`${name}/`))) {
      if (entry.isDirectory) found.push(...(await filesIn(entry)));
      else found.push({ path: entry.fullPath.slice(1), file: await new Promise((resolve, reject) => entry.file(resolve, reject)) });
    }
  }
  return found;
}

// A file alone may be an archive, or a model with any name.
export function modelsAmong(files) {
  return files.length === 1 ? files : files.filter(isOnnx).sort((a, b) => a.path.localeCompare(b.path));
}

// The file's name, or else its folder's. Every exporter writes a model.onnx, so that names nothing.
export function suggestedName(path) {
  const stems = path.replace(/(\.(onnx|zip|tar|tgz|gz))+$/i, "").split("/");
  const names = stems.map((stem) => stem.replace(/[^\w.-]+/g, "-").replace(/^[_.-]+/, "").slice(0, 128));
  return names.findLast((name) => !PLAIN_STEM.test(name)) ?? "";
}

// The folder that was dropped is the bundle's, as with `onnxray push FOLDER`, so its name is in no part's.
export function bundleFolderOf(models) {
  const outer = models[0].path.slice(0, models[0].path.indexOf("/") + 1);
  return models.every(({ path }) => path.startsWith(outer)) ? outer : "";
}

// A model and its data may come in two drops, in either order. Another model or an archive starts afresh.
export function combine(earlier, added, folder) {
  const isComplete = added.length === 1 && ARCHIVE.test(added[0].path);
  if (isComplete || earlier.some(isOnnx) === added.some(isOnnx)) return added;
  const [withModel, data] = added.some(isOnnx) ? [added, earlier] : [earlier, added];
  const home = added.some(isOnnx) ? folderOf(added.find(isOnnx).path) : folder;
  const moved = data.map(({ path, file }) => ({ path: path.startsWith(home) ? path : home + path, file }));
  const all = withModel === added ? [...moved, ...added] : [...earlier, ...moved];
  return [...new Map(all.map((each) => [each.path, each])).values()]; // Of two with one path, the newer stays.
}

// Gives the files that the models name, and the names that none has. Any other would count towards a model's size.
export async function dataFilesOf(models, files) {
  const [data, missing] = [new Set(), new Set()];
  for (const model of models.filter(isOnnx)) {
    const beside = files.filter((each) => !models.includes(each) && each.path.startsWith(folderOf(model.path)));
    const { needed, possible } = await namedFiles(model.file);
    const present = new Set(beside.map(({ path }) => baseName(path)));
    for (const each of beside) if (needed.has(baseName(each.path)) || possible.has(baseName(each.path))) data.add(each);
    for (const name of needed) if (!present.has(name)) missing.add(name);
  }
  return { data: [...data], missing: [...missing] };
}

const scans = new WeakMap(); // By file, since a large one takes seconds.

function namedFiles(file) {
  if (!scans.has(file)) scans.set(file, scanForNames(file));
  return scans.get(file);
}

async function scanForNames(file) {
  const [needed, possible] = [new Set(), new Set()];
  for (let start = 0; start < file.size; start += CHUNK_BYTES) {
    const bytes = new Uint8Array(await file.slice(start, start + CHUNK_BYTES + LONGEST_ENTRY).arrayBuffer());
    // Searching the bytes is twice as fast as decoding them to search the text.
    for (let at = bytes.indexOf(KEY_TAG); at >= 0 && at < CHUNK_BYTES + TAG_BYTES; at = bytes.indexOf(KEY_TAG, at + 1)) {
      if (hasAt(bytes, at, LOCATION_KEY)) (isExternalData(bytes, at) ? needed : possible).add(nameAt(bytes, at + LOCATION_KEY.length));
      else if (hasAt(bytes, at, COMPILED_GRAPH_KEY)) possible.add(nameAt(bytes, at + COMPILED_GRAPH_KEY.length));
    }
  }
  return { needed, possible };
}

function hasAt(bytes, at, key) {
  for (let index = 0; index < key.length; index++) if (bytes[at + index] !== key.charCodeAt(index)) return false;
  return true;
}

// Metadata may have the key "location" too. The tag tells them apart, and a length of one byte or two follows it.
function isExternalData(bytes, at) {
  return bytes[bytes[at - 2] < 128 ? at - 2 : at - 3] === EXTERNAL_DATA_TAG;
}

// The file name in a protobuf string whose length takes one byte or two.
function nameAt(bytes, at) {
  const [length, start] = bytes[at] < 128 ? [bytes[at], at + 1] : [bytes[at] - 128 + 128 * bytes[at + 1], at + 2];
  return baseName(new TextDecoder().decode(bytes.subarray(start, start + length)));
}
