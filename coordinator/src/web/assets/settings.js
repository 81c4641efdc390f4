// The fields of a new job. Every key of job.toml has one, made from its JSON Schema.

import { button, dialog, el, empty, labelled, options, redraw, valueText, withCode } from "./parts.js";

const TABLES = ["model", "data", "prior", "validation", "buckets", "lora", "embedding", "hypernetwork", "train", "optimizer", "loss", "samples", "output", "checkpoint", "cluster"];
const MAIN_KEYS = {
  name: "Name",
  "train.steps": "Steps",
  "train.resolution": "Resolution",
  "lora.rank": "Rank",
  "train.learning_rate": "Learning rate",
  "train.batch": "Batch",
};
const PROMPT = "data.prompt";
const [BASE, SAMPLES] = ["model.base", "samples.prompts"];
const PRESETS = [
  ["subject", "A person, a pet or an object"],
  ["style", "A style: rank 32, with mirrored images"],
  ["quick", "A quick try: 200 steps"],
  ["none", "None: only coord's defaults"],
];
const HUB_MODELS = [
  ["stable-diffusion-v1-5/stable-diffusion-v1-5", "Stable Diffusion 1.5"],
  ["stabilityai/stable-diffusion-xl-base-1.0", "SDXL"],
  ["Tongyi-MAI/Z-Image", "Z-Image"],
  ["black-forest-labs/FLUX.2-klein-base-4B", "FLUX.2 klein 4B"],
];
const opened = new Set();
let search = "";

// The schema's properties by their dotted keys. `buckets` is also a key of its own, since an empty table turns it on.
export function keysOf({ properties }) {
  const within = (table) => Object.entries(properties[table].items?.properties ?? properties[table].properties ?? {}).map(([key, own]) => [`${table}.${key}`, own]);
  const buckets = { type: "boolean", description: "Each image keeps about its own aspect ratio.", default: false };
  return new Map([["name", properties.name], ["method", properties.method], ["buckets", buckets], ...TABLES.flatMap(within)]);
}

function choicesOf(property) {
  if ([property.type].flat().includes("boolean")) return [true, false];
  const listed = [property.const, ...(property.enum ?? []), ...(property.examples ?? []), ...(property.oneOf ?? property.anyOf?.slice(0, 1) ?? []).flatMap(choicesOf)];
  return listed.filter((choice) => choice !== undefined && choice !== null);
}

const tableOf = (key) => (key === "method" ? "model" : key.split(".")[0]);
const describe = ({ description = "" }) => withCode(description.replace(/\[([^\]]+)\]\([^)]+\)/g, "$1").replace(/\s+/g, " "));

// An empty field leaves its key to the preset, whose value it shows in grey.
function field(draft, key, { label = key, hint, choices } = {}) {
  const { view, keys } = draft;
  const [property, text, id] = [keys.get(key) ?? {}, draft.value(key), `key-${key}`];
  const problems = view.problems.filter((problem) => problem.key === key);
  const [hasPreset, isUnset] = [key in view.preset_values, text === ""];
  const usual = text === null ? (key !== "data.images" ? view.values?.[key] : null) ?? view.preset_values[key] ?? property.default : isUnset ? property.default : undefined;
  choices ??= [...new Set(choicesOf(property).map(String))].map((choice) => [choice, ""]);
  const isList = key === SAMPLES || key === "lora.layers";
  const control = el(isList ? "textarea" : "input", {
    id,
    value: text ?? "",
    placeholder: key === BASE ? "Choose one, or write a hub id" : valueText(usual),
    list: choices.length > 0 && `${id}-choices`,
    autocomplete: "off",
    spellcheck: "false",
    "aria-invalid": problems.length > 0 && "true",
    "aria-describedby": `${id}-help`,
    oninput: ({ target }) => draft.setKey(key, target.value.trim() ? target.value : null),
    onchange: draft.flush,
  });
  const toggle = () => (draft.setKey(key, isUnset ? null : ""), redraw());
  return el("div.field", { id: `field-${key}` },
    el("div.spread", {},
      el("label", { for: id }, label),
      hasPreset && label === key && el("button.plain", { type: "button", onclick: toggle }, isUnset ? "Use the preset's" : "Unset")),
    control,
    choices.length > 0 && el("datalist", { id: `${id}-choices` }, options(choices)),
    el("small", { id: `${id}-help` },
      el("div.problem", {}, problems.map(({ text }) => withCode(text))),
      el("div.quiet", {}, hint ?? describe(property))));
}

function addKey(draft) {
  dialog("Add a key", [
    labelled("Key", el("input", { name: "key", required: true, placeholder: "sweep.lora.rank" }), "sweep.TABLE.KEY makes one job for each value. data.2.images names a second folder."),
    labelled("Value", el("input", { name: "value", required: true, placeholder: "8, 16, 32" })),
  ], "Add", ({ key, value }) => draft.send({ keys: { [key.trim()]: value } }));
}

function allKeys(draft) {
  const others = [...draft.keys.keys()].filter((key) => !(key in MAIN_KEYS) && ![PROMPT, BASE, SAMPLES].includes(key));
  const isFound = (key) => `${key} ${draft.keys.get(key).description}`.toLowerCase().includes(search.toLowerCase());
  function section(table) {
    const keys = others.filter((key) => tableOf(key) === table && isFound(key));
    const changed = keys.filter((key) => draft.value(key) !== null).length;
    const problems = draft.view.problems.filter(({ key }) => key === table && table !== "buckets");
    // An empty draft has no images, which the drop zone says better.
    const hasProblem = problems.length > 0 || draft.view.problems.some(({ key }) => keys.includes(key) && (key !== "data.images" || draft.value(key)));
    const ontoggle = ({ target }) => (target.open ? opened.add(table) : opened.delete(table), redraw());
    const isOpen = opened.has(table) || hasProblem || search !== "";
    return keys.length > 0 && el("details", { id: `table-${table}-${search !== ""}`, open: isOpen, ontoggle: search ? null : ontoggle },
      el("summary", { id: `key-${table === "buckets" ? "buckets-table" : table}` }, el("code", {}, `[${table}]`), changed > 0 && el("span.badge.running", {}, `${changed} set`)),
      el("p.problem", {}, problems.map(({ text }) => withCode(text))),
      isOpen && el("div.fields.wide", {}, keys.map((key) => field(draft, key))));
  }
  const added = Object.keys(draft.view.settings.keys).filter((key) => !draft.keys.has(key));
  const reset = () => dialog("Reset all settings?", empty("The images and their captions stay."), "Reset", () => draft.send({ reset_settings: true }));
  return el("section.card.stack", {},
    el("h2", {}, "All settings"),
    el("div.row", {},
      el("input", { id: "find-key", type: "search", placeholder: "Find a setting", "aria-label": "Find a setting", value: search, oninput: ({ target }) => ((search = target.value), redraw()) }),
      el("div.row.actions", {}, button("Add a key or a sweep", () => addKey(draft)), button("Reset all", reset))),
    added.length > 0 && el("div.fields.wide", {}, added.map((key) => field(draft, key, { hint: "Empty the field to remove this key." }))),
    el("div", {}, TABLES.map(section)));
}

export const promptField = (draft) =>
  field(draft, PROMPT, { label: "Caption for images without one", hint: "A rare word names your subject, as in “a photo of sks dog”." });

export function settingsCards(draft) {
  const stored = draft.view.models.map(({ id, job }) => [id, `on this cluster, from ${job}`]);
  const uploaded = draft.view.uploaded_models;
  const remove = (path) => el("div.row", {}, el("span.quiet", {}, `Uploaded: ${path}`), button("Remove", () => draft.remove(path), { "aria-label": `Remove ${path}` }));
  const hint = draft.view.job ? `This is ${draft.view.job.family}.` : "One that the cluster has, one from the Hugging Face Hub, or a file or folder that you have dropped above.";
  return [
    el("section.card.stack", {},
      el("h2", {}, "Model and preset"),
      el("div.fields.wide", {},
        field(draft, BASE, { label: "Model", hint, choices: [...uploaded.map((path) => [path, "uploaded"]), ...stored, ...HUB_MODELS] }),
        labelled("Preset", el("select", { id: "preset", value: draft.view.settings.preset, onchange: ({ target }) => draft.setPreset(target.value) }, options(PRESETS)),
          "Empty fields show its values in grey.")),
      el("div.stack", {}, uploaded.map(remove)),
      el("div.fields", {}, Object.entries(MAIN_KEYS).map(([key, label]) => field(draft, key, { label, hint: "" }))),
      field(draft, SAMPLES, { label: "Sample prompts", hint: "One on each line. Their images show how the training goes." })),
    allKeys(draft),
  ];
}
