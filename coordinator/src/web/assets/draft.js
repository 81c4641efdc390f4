// The page for a new job. The coordinator keeps the draft; edits wait in localStorage until it has them.

import { imagesCard, progress, showImageProblems } from "./images.js";
import { pageOf } from "./job.js";
import { counted, el, empty, redraw, size, span, withCode } from "./parts.js";
import { MAX_COST, forgetWish, loadOffers, rentRequest, rentSection } from "./renting.js";
import { Unreachable, call, say, user } from "./server.js";
import { keysOf, promptField, settingsCards } from "./settings.js";
import { uploads } from "./uploads.js";

const TYPING_MILLISECONDS = 400;
// The plan follows the fleet, so it is fetched again even if nothing was edited.
const STALE_MILLISECONDS = 10000;
const STORAGE = `coord edits of ${user}`;
const unsent = JSON.parse(localStorage.getItem(STORAGE)) ?? { keys: {}, captions: {} };
let [typing, requests, loaded] = [0, Promise.resolve(), { at: 0 }];
let needsSending = true;

const hasUnsent = () => Object.keys(unsent.keys).length + Object.keys(unsent.captions).length > 0;
const progressMark = () => `${uploads.finished} ${draft.activity.captioning?.done} ${draft.activity.captioning?.is_running}`;

// One request at a time, so that an older view never replaces a newer one.
function inTurn(work) {
  const done = requests.then(work);
  requests = done.catch(() => {});
  return done;
}

async function exchange(more = {}, isTyping = false) {
  // Each prefix of a model's name would be looked up on the hub.
  const isReady = ([key]) => !(isTyping && key.startsWith("model.") && document.activeElement.id === `key-${key}`);
  const sent = { keys: Object.fromEntries(Object.entries(unsent.keys).filter(isReady)), captions: { ...unsent.captions } };
  const edits = { ...more, ...sent, keys: { ...sent.keys, ...more.keys } };
  needsSending = false;
  if (Object.keys({ ...more, ...sent.keys, ...sent.captions }).length) {
    await call("draft", "PATCH", edits).catch((error) => ((needsSending = error instanceof Unreachable), Promise.reject(error)));
  }
  const mark = progressMark();
  draft.view = await call("draft");
  loaded = { at: Date.now(), mark };
  for (const part of ["keys", "captions"]) {
    for (const [name, value] of Object.entries(sent[part])) if (unsent[part][name] === value) delete unsent[part][name];
  }
  localStorage.setItem(STORAGE, JSON.stringify(unsent));
  redraw();
}

function edit(part, name, value) {
  unsent[part][name] = value;
  localStorage.setItem(STORAGE, JSON.stringify(unsent));
  clearTimeout(typing);
  typing = setTimeout(() => inTurn(() => exchange({}, true)), TYPING_MILLISECONDS);
}

const draft = {
  view: null,
  keys: null,
  renting: null,
  activity: {},
  value: (key) => (Object.hasOwn(unsent.keys, key) ? unsent.keys[key] : draft.view.settings.keys[key] ?? null),
  caption: ({ path, caption }) => (Object.hasOwn(unsent.captions, path) ? unsent.captions[path] : caption ?? ""),
  setKey: (key, text) => edit("keys", key, text),
  setCaption: (path, text) => edit("captions", path, text),
  send: (edits) => inTurn(() => exchange(edits)),
  flush: () => draft.send(),
  remove: (path) => draft.send({ remove: [path] }),
  setPreset: (preset) => ((draft.view.settings.preset = preset), draft.send({ preset })),
  async begin(task, body) {
    await draft.flush();
    draft.activity = await call(`draft/${task}`, "POST", body);
    redraw();
  },
  async stop() {
    draft.activity = await call("draft/activity", "DELETE");
    redraw();
  },
};

async function load() {
  draft.keys ??= keysOf(await call("schema"));
  draft.activity = await call("draft/activity");
  const { starting } = draft.activity;
  if (starting && !starting.is_running && starting.jobs.length) {
    await draft.stop();
    forgetWish();
    if (starting.error) say(starting.error, true);
    if (location.hash === "#new") location.hash = pageOf(starting.jobs);
  }
  if (needsSending || loaded.mark !== progressMark() || Date.now() - loaded.at > STALE_MILLISECONDS) await inTurn(() => exchange({}, true));
  draft.renting ??= (await call("overview")).renting;
  loadOffers(draft).then(redraw);
}

function problemList() {
  const { problems } = draft.view;
  const inFiles = new Set(problems.filter(({ file }) => file).map(({ file }) => file)).size;
  const link = (text, onclick) => el("li", {}, el("button.plain.problem", { type: "button", onclick }, text));
  function item({ key, text }) {
    const focus = () => (key === "data.images" && draft.value(key) === null ? document.querySelector("#drop button") : document.getElementById(`key-${key}`))?.focus();
    const label = document.querySelector(`label[for="${CSS.escape(`key-${key}`)}"]`)?.textContent;
    return key ? link([label && `${label}: `, withCode(text)], focus) : el("li.problem", {}, withCode(text));
  }
  return problems.length > 0 && el("ul.list", {},
    inFiles > 0 && link(`${counted(inFiles, "file")} cannot be used`, showImageProblems),
    problems.filter(({ file }) => !file).map(item));
}

function prediction({ plan, job, images }) {
  const fact = (name, value) => el("div.spread", {}, el("span.quiet", {}, name), el("b", {}, value));
  const device = ({ name, device, left_out, predicted_bytes, usable_bytes, precision, savers }) => el("div.device", {},
    el("div.spread", {}, el("b", {}, name, el("span.quiet", {}, ` ${device}`)), el("span.whole", {}, !left_out && `${size(predicted_bytes)} of ${size(usable_bytes)}`)),
    el("small.quiet", {}, left_out ? `Not used: ${left_out}` : [precision, ...savers].join(", ")));
  return el("div.stack", { id: "prediction" },
    el("div", {},
      fact("Images", images.length.toLocaleString("en")),
      fact("Steps", job.steps.toLocaleString("en")),
      !plan.obstacle && fact("Training time", `about ${span(plan.total_seconds)}`),
      !plan.obstacle && fact("Cost", plan.cost > 0 ? plan.cost.toFixed(2) : "none")),
    job.count > 1 && empty(`These figures are for the first of the sweep's ${job.count} jobs.`),
    plan.obstacle && el("p.warning", {}, "It would wait in the queue: ", withCode(plan.obstacle)),
    plan.devices.map(device));
}

function planCard() {
  const { view, activity: { starting, captioning } } = draft;
  const rent = rentRequest();
  const waitsFor = uploads.listing + uploads.files > 0 ? "the uploads" : captioning?.is_running ? "the captions" : rent && !draft.value(MAX_COST) && "a spending limit";
  // An edit that is on its way may mend the problems.
  const isBlocked = Boolean(waitsFor) || (view.problems.length > 0 && !hasUnsent());
  const start = el("button.primary", { id: "start", "aria-disabled": `${isBlocked}`, onclick: () => isBlocked || (rent ? draft.begin("rent", rent) : draft.begin("start")) },
    waitsFor ? `Waiting for ${waitsFor}` : `${rent ? "Rent and start" : "Start"}${view.job?.count > 1 ? ` ${view.job.count} jobs` : ""}`);
  return el("aside.card.stack.plan", {},
    el("h2", {}, "Plan"),
    problemList(),
    view.plan && !rent && prediction(view),
    rentSection(draft, draft.renting),
    view.warnings.length > 0 && el("ul.list.warning", {}, view.warnings.map((text) => el("li", {}, withCode(text)))),
    starting?.is_running ? progress(starting.text || "Starting…", starting.done / Math.max(starting.total, 1), draft.stop) : start,
    starting?.error && el("p.problem", { role: "alert" }, "It did not start: ", withCode(starting.error)),
    el("details", {}, el("summary", {}, "As a job.toml"), el("pre.log", { tabindex: 0 }, view.job_toml)));
}

export function draftPage() {
  loaded = { at: 0 };
  const render = () => [
    el("section.title", {}, el("h1", {}, "New job"), el("span.quiet", {}, "Everything here is saved as you go.")),
    el("div.draft", {}, el("div.stack", {}, imagesCard(draft, promptField(draft)), settingsCards(draft)), planCard()),
  ];
  return { load, render, title: () => "New job" };
}
