// The images of a new job: adding them, their crops and their captions.

import { bar, button, counted, dialog, el, empty, labelled, options, pager, percent, redraw, size, withCode } from "./parts.js";
import { encodePath, say } from "./server.js";
import { chosenFiles, dismissFailures, droppedFiles, stopUploads, upload, uploads } from "./uploads.js";

const ON_A_PAGE = 24;
const MAX_FAILURES_SHOWN = 10;
const shown = { page: 0, kind: "all", text: "" };

function show(change) {
  Object.assign(shown, { page: 0 }, change);
  redraw();
}

// Two cameras both call a photo IMG_0001.JPG, so a batch that would replace another image gets a folder of its own.
function add(draft, entries) {
  const sizes = new Map(draft.view.images.map(({ path, file }) => [path, file.size]));
  const collides = (prefix) => entries.some(({ path, file }) => (sizes.get(prefix + path) ?? file.size) !== file.size);
  let prefix = "";
  for (let number = 2; collides(prefix); number += 1) prefix = `added ${number}/`;
  if (prefix) say(`Other images have these names, so the new ones go into the folder “${prefix.slice(0, -1)}”.`);
  upload(entries.map(({ path, file }) => ({ path: prefix + path, file })).sort((a, b) => a.path.localeCompare(b.path))).then(redraw);
  redraw();
}

function dropZone(draft) {
  function onchange({ target }) {
    add(draft, chosenFiles(target.files));
    target.value = "";
  }
  const chooser = (text, id, attributes) => [
    button(text, () => document.getElementById(id).click()),
    el("input", { id, type: "file", multiple: true, hidden: true, onchange, ...attributes }),
  ];
  return el("div.drop", { id: "drop", ondrop: async ({ dataTransfer }) => add(draft, await droppedFiles(dataTransfer)) },
    el("p", {}, el("b", {}, "Drop photos, folders or a zip here."), " A .txt file beside a photo is its caption."),
    el("div.row", {}, chooser("Choose files", "files"), chooser("Choose a folder", "folder", { webkitdirectory: true })));
}

export const progress = (text, part, stop) =>
  el("div.task", {}, el("div.spread", {}, el("span", {}, text), button("Stop", stop)), bar(["work", part]));

function uploadStatus() {
  const { listing, files, done, bytes, sent, failures, isStalled } = uploads;
  const text = isStalled ? "Waiting for the coordinator…" : `Uploading: ${done} of ${counted(files, "file")}, ${size(sent)} of ${size(bytes)}`;
  return el("div", {},
    listing > 0 && empty(`Preparing ${counted(listing, "file")}…`),
    files > 0 && progress(text, sent / Math.max(bytes, 1), stopUploads),
    [...failures].slice(0, MAX_FAILURES_SHOWN).map(([path, problem]) => el("p.problem", {}, `${path} was not uploaded: `, withCode(problem))),
    failures.size > 0 && button(`Dismiss ${counted(failures.size, "error")}`, () => (dismissFailures(), redraw())));
}

function generateCaptions(draft) {
  const server = draft.view.caption_server;
  if (!server) {
    return dialog("Captions need a vision model", [
      empty("Start one, for example with Ollama, and name it when you start coord. The same options work for ", el("code", {}, "coord serve"), "."),
      el("pre.command", {}, "ollama pull qwen2.5vl:3b\ncoord ui --caption-url http://localhost:11434 --caption-model qwen2.5vl:3b"),
    ]);
  }
  dialog("Generate captions", [
    labelled("Style", el("select", { name: "style" }, options([["sentences", "Sentences"], ["tags", "Tags"]]))),
    labelled("Trigger word", el("input", { name: "trigger", placeholder: "sks dog" }), "Every caption starts with it."),
    labelled("Your own instruction", el("textarea", { name: "instruction", rows: 2 }), "Optional: what to ask the model about each image."),
    el("label.row", {}, el("input", { type: "checkbox", name: "overwrite" }), "Also replace the captions that exist"),
    empty(`The images are sent to ${server}.`),
  ], "Generate", (fields) => draft.begin("captions", { ...fields, overwrite: "overwrite" in fields }));
}

function captionStatus(draft) {
  const task = draft.activity.captioning;
  if (task?.is_running) return progress(task.text || `Captioning: ${task.done} of ${task.total}`, task.done / Math.max(task.total, 1), draft.stop);
  return task?.error && el("p.problem", {}, "Captioning stopped: ", withCode(task.error));
}

// The whole image, with what the crop leaves out darkened.
function crop({ path, file, dimensions: [width, height], kept }) {
  const longer = Math.max(width, height);
  return el("div.frame", { style: { width: percent(width / longer), height: percent(height / longer) } },
    el("img", { src: `api/draft/thumbnails/${encodePath(path)}?${file.sha256.slice(0, 12)}`, alt: "", loading: "lazy" }),
    el("span.crop", { style: { width: percent(kept[0]), height: percent(kept[1]) } }));
}

function tile(draft, image, problem) {
  const { path } = image;
  const [id, name] = [encodeURIComponent(path), path.split("/").at(-1)];
  const caption = { id: `caption-${id}`, rows: 3, "aria-label": `Caption of ${path}`, "aria-invalid": Boolean(problem) && "true", placeholder: image.fallback ?? "No caption yet" };
  return el("figure.image", { id: `image-${id}` },
    el("div.square", {}, image.file ? crop(image) : el("span.quiet", {}, "Cannot be shown")),
    el("figcaption.spread", {},
      el("small.quiet", { title: image.size ? `${path}, trained at ${image.size.join("×")}` : path }, name, image.size && ` · ${image.size.join("×")}`),
      el("button.plain", { type: "button", "aria-label": `Remove ${path}`, onclick: () => draft.remove(path) }, "Remove")),
    image.file && el("textarea", { ...caption, value: draft.caption(image), oninput: ({ target }) => draft.setCaption(path, target.value) }),
    problem && el("small.problem", {}, withCode(problem)));
}

function gallery(draft) {
  const { images, problems } = draft.view;
  const failures = Object.entries(draft.activity.captioning?.failures ?? {});
  const problemOf = new Map([...failures, ...problems.filter(({ file }) => file).map(({ file, text }) => [file, text])]);
  const paths = new Set(images.map(({ path }) => path));
  const unreadable = problems.filter(({ file }) => file && !paths.has(file)).map(({ file }) => ({ path: file }));
  const all = [...unreadable, ...images];
  // An image stays in the list while its caption is being typed.
  const isEdited = ({ path }) => document.activeElement.id === `caption-${encodeURIComponent(path)}`;
  const kinds = { all: () => true, uncaptioned: (image) => image.file && !image.caption, problems: ({ path }) => problemOf.has(path) };
  const hasText = ({ path, caption }) => `${path} ${caption ?? ""}`.toLowerCase().includes(shown.text.toLowerCase());
  const matching = all.filter((image) => isEdited(image) || (kinds[shown.kind](image) && hasText(image)));
  const pages = Math.ceil(matching.length / ON_A_PAGE);
  const page = Math.min(shown.page, Math.max(0, pages - 1));
  const names = [["all", "All"], ["uncaptioned", "Without a caption"], ["problems", "With a problem"]];
  const removeAll = () => dialog(`Remove all ${counted(draft.view.files, "file")}?`, empty("The captions that were written here are lost."), "Remove all", () => draft.send({ remove_all: true }));
  return el("div.stack", {},
    el("div.row", {},
      el("select", { id: "kind", "aria-label": "Which images", value: shown.kind, onchange: ({ target }) => show({ kind: target.value }) },
        options(names.map(([kind, name]) => [kind, `${name} (${all.filter(kinds[kind]).length})`]))),
      el("input", { id: "find", type: "search", placeholder: "Name or caption", "aria-label": "Search the images", value: shown.text, oninput: ({ target }) => show({ text: target.value }) }),
      el("div.row.actions", {}, button("Generate captions", () => generateCaptions(draft), { disabled: draft.activity.captioning?.is_running }), button("Remove all", removeAll))),
    captionStatus(draft),
    el("div.images", {}, matching.slice(page * ON_A_PAGE, (page + 1) * ON_A_PAGE).map((image) => tile(draft, image, problemOf.get(image.path)))),
    pager(page, pages, (page) => show({ page })));
}

export function showImageProblems() {
  show({ kind: "problems", text: "" });
  document.getElementById("kind")?.focus();
}

export const imagesCard = (draft, promptField) =>
  el("section.card.stack", {}, el("h2", {}, "Images and captions"), dropZone(draft), uploadStatus(), promptField, draft.view.files > 0 && gallery(draft));
