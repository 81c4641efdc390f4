// Uploads files in chunks. The queue is also kept in IndexedDB, so that it goes on after a reload.

import { Unreachable, call, encodePath, sleep, user } from "./server.js";

// The coordinator's limit on a request.
const CHUNK_BYTES = 4 << 20;
const AT_ONCE = 3;
const RETRY_MILLISECONDS = 2000;

const waiting = [];
let senders = 0;
let generation = 0;
// `finished` only ever grows, so that a page can tell that files have arrived.
export const uploads = { listing: 0, files: 0, done: 0, bytes: 0, sent: 0, finished: 0, failures: new Map(), isStalled: false };

// In a private window there may be no database, and then a reload ends the uploads.
const database = new Promise((resolve) => {
  const opening = indexedDB.open(`coord uploads of ${user}`);
  opening.onupgradeneeded = () => opening.result.createObjectStore("files", { keyPath: "path" });
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => resolve(null);
});
const withStore = async (use) => (await database) && use((await database).transaction("files", "readwrite").objectStore("files"));

async function send({ path, file }) {
  const own = generation;
  for (let offset = 0, isWhole = false; !isWhole && own === generation; ) {
    const bytes = await file.slice(offset, offset + CHUNK_BYTES).arrayBuffer().catch(() => Promise.reject(new Error("it cannot be read any more; add it again")));
    try {
      // The answer is the number of bytes that have arrived, which is more than were sent if an earlier upload broke off.
      const received = await call(`draft/uploads/${file.lastModified}/${file.size}/${offset}/${encodePath(path)}`, "PUT", bytes);
      uploads.sent += received - offset;
      [offset, isWhole, uploads.isStalled] = [received, received >= file.size, false];
    } catch (error) {
      if (!(error instanceof Unreachable)) throw error;
      uploads.isStalled = true;
      await sleep(RETRY_MILLISECONDS);
    }
  }
}

async function sendWaiting() {
  senders += 1;
  for (let entry; (entry = waiting.shift()); ) {
    const { path } = entry;
    // A file that fails stays in the database until its error is dismissed, since a reload may be the cause.
    await send(entry).then(() => withStore((store) => store.delete(path)), (error) => uploads.failures.set(path, error.message));
    uploads.done += 1;
    uploads.finished += 1;
  }
  senders -= 1;
  if (!senders) Object.assign(uploads, { files: 0, done: 0, bytes: 0, sent: 0, isStalled: false });
  if (!senders) dispatchEvent(new Event("refresh"));
}

function enqueue(entries) {
  for (const entry of entries) {
    waiting.push(entry);
    uploads.failures.delete(entry.path);
    uploads.files += 1;
    uploads.bytes += entry.file.size;
  }
  while (senders < AT_ONCE && waiting.length) sendWaiting();
}

// Each entry has a `path` and a `file`. Until they are in the database, the browser asks before it leaves the page.
export async function upload(entries) {
  const warn = (event) => event.preventDefault();
  addEventListener("beforeunload", warn);
  uploads.listing += entries.length;
  await withStore(async (store) => {
    entries.forEach((entry) => store.put(entry));
    await new Promise((resolve) => (store.transaction.oncomplete = store.transaction.onabort = resolve));
  });
  uploads.listing -= entries.length;
  removeEventListener("beforeunload", warn);
  enqueue(entries);
}

export function dismissFailures() {
  const paths = [...uploads.failures.keys()];
  withStore((store) => paths.forEach((path) => store.delete(path)));
  uploads.failures.clear();
}

export function stopUploads() {
  generation += 1;
  waiting.length = 0;
  withStore((store) => store.clear());
}

async function filesWithin(entry) {
  if (entry.isFile) return [{ path: entry.fullPath.slice(1), file: await new Promise((resolve, reject) => entry.file(resolve, reject)) }];
  const [reader, children] = [entry.createReader(), []];
  // A reader returns a hundred entries at a time.
  for (let some; (some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) children.push(...some);
  return (await Promise.all(children.map(filesWithin))).flat();
}

export const chosenFiles = (files) => [...files].map((file) => ({ path: file.webkitRelativePath || file.name, file }));

export async function droppedFiles({ items }) {
  const filesOf = (item) => (item.webkitGetAsEntry() ? filesWithin(item.webkitGetAsEntry()) : chosenFiles([item.getAsFile()]));
  return (await Promise.all([...items].filter(({ kind }) => kind === "file").map(filesOf))).flat();
}

withStore((store) => (store.getAll().onsuccess = ({ target }) => enqueue(target.result)));
