// The elements that pages are made of. Names, captions and reasons come from other people, and only ever become text
// nodes and attribute values.

// The stylesheet has colours for this many jobs.
export const MAX_COMPARED = 8;
const SVG = new Set(["svg", "path", "line", "text", "circle", "title"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "ontoggle", "ondragover", "ondrop"];
const isAbsent = (value) => value === null || value === undefined || value === false;

// An absent child leaves an empty text node, so that its siblings keep their positions for `update`.
const nodes = (children) => children.flat(Infinity).map((child) => (child instanceof Node ? child : new Text(isAbsent(child) ? "" : child)));

export function el(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  node.append(...nodes(children));
  for (const [key, value] of Object.entries(attributes)) {
    // The Content Security Policy forbids style attributes, but allows setting style properties.
    if (key === "style") Object.assign(node.style, value);
    else if (HANDLERS.includes(key) || key === "value" || key === "checked") node[key] = value;
    else if (!isAbsent(value)) node.setAttribute(key, value === true ? "" : value);
  }
  return node;
}

// Changes only what differs, so that images, scrolling, selections and the focus survive a refresh.
export function update(parent, children) {
  const wanted = nodes(children);
  wanted.forEach((fresh, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) old.replaceWith(fresh);
    else if (!(old instanceof Text)) patch(old, fresh);
    else if (old.data !== fresh.data) old.data = fresh.data;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patch(old, fresh) {
  const { value, checked } = fresh;
  // Whether a <details> is open is the user's choice.
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else old.setAttribute(name, value);
  }
  for (const handler of HANDLERS) if (old[handler] !== fresh[handler]) old[handler] = fresh[handler];
  update(old, [...fresh.childNodes]);
  if (!old.matches("input:not([type=file]), textarea, select")) return;
  const isTyping = old === document.activeElement && old.matches("textarea, input:not([type])");
  if (old.value !== value && !isTyping) old.value = value;
  if (checked !== undefined) old.checked = checked;
}

// Asks app.js to draw the page again from its state.
export const redraw = () => dispatchEvent(new Event("redraw"));

export const percent = (part) => `${(100 * part).toFixed(1)}%`;
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const card = (title, ...content) => el("section.card", {}, el("h2", {}, title), content);
export const badge = (state) => el(`span.badge.${state}`, {}, state);
export const bar = (...parts) => el("div.bar", {}, parts.map(([kind, part]) => el(`span.${kind}`, { style: { width: percent(part) } })));
export const empty = (...text) => el("p.quiet", {}, text);
export const figure = (value, label) => el("div.figure", {}, el("b", {}, value), el("span.quiet", {}, label));
export const button = (text, onclick, attributes = {}) => el("button", { type: "button", onclick, ...attributes }, text);
export const labelled = (text, control, hint) => el("label.field", {}, el("span", {}, text), control, hint && el("small.quiet", {}, hint));
export const options = (pairs) => pairs.map(([value, text]) => el("option", { value }, text));
export const jobLink = (id, text) => el("a", { href: `#${encodeURIComponent(id)}` }, text);
export const legend = (...entries) => el("div.legend.quiet", {}, entries.filter(Boolean).map(([kind, text]) => el("span", {}, el(`i.${kind}`, {}), text)));

// Shows what a message has between backticks as code.
export const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? el("code", {}, part) : part));

// A wide table scrolls, for which it must be able to take the keyboard's focus.
export function table(headings, rows) {
  const head = el("tr", {}, headings.map((heading) => el("th", { scope: "col" }, heading)));
  return el("div.scroll", { tabindex: 0 }, el("table", {}, head, rows.map((cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell))))));
}

export function pager(page, pages, turnTo) {
  // A button that is really disabled would lose the focus.
  const turn = (text, to) => button(text, () => to >= 0 && to < pages && turnTo(to), { "aria-disabled": `${to < 0 || to >= pages}` });
  return pages > 1 && el("div.row.pager", {}, turn("Previous", page - 1), el("span.quiet", {}, `Page ${page + 1} of ${pages}`), turn("Next", page + 1));
}

// A modal form. It stays open and shows the error if `submit` fails, and without `submit` it only informs.
export function dialog(title, content, verb, submit) {
  const [problem, go] = [el("p.problem", { role: "alert" }), submit && el("button.primary", {}, verb)];
  async function onsubmit(event) {
    event.preventDefault();
    go.disabled = true;
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
      box.close();
    } catch (error) {
      update(problem, withCode(error.message));
      go.disabled = false;
      go.focus();
    }
  }
  const buttons = el("div.row.end", {}, button(submit ? "Go back" : "Close", () => box.close()), go);
  const box = el("dialog.card", { "aria-label": title }, el("form.stack", { onsubmit }, el("h2", {}, title), content, problem, buttons));
  box.onclose = () => box.remove();
  document.body.append(box);
  box.showModal();
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function span(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const date = (unixSeconds) => new Date(1000 * unixSeconds).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
export const timeLeft = (job) => (job.state === "running" && job.seconds_per_step ? span((job.steps - job.step) * job.seconds_per_step) : null);

// A key's value as one would type it.
export function valueText(value) {
  if (value === undefined || typeof value === "string") return value ?? "";
  return Array.isArray(value) && value.every((item) => typeof item === "string") ? value.join("\n") : JSON.stringify(value);
}
