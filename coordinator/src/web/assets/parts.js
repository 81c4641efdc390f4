// Names and reasons come from other machines. They only ever become text nodes and attribute values.

const SVG = new Set(["svg", "path", "line", "text", "circle", "title"]);

export function el(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    // The Content Security Policy forbids style attributes, but allows setting style properties.
    if (key === "width" && !SVG.has(tag)) node.style.width = `${(100 * value).toFixed(1)}%`;
    else node.setAttribute(key, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

// Changes only what differs, so that images, scrolling and selections survive a refresh.
export function update(parent, children) {
  const attributes = (node) => JSON.stringify([...node.attributes].map(({ name, value }) => [name, value]));
  children.forEach((fresh, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (old.nodeName === fresh.nodeName && old.attributes && attributes(old) === attributes(fresh)) update(old, [...fresh.childNodes]);
    else old.replaceWith(fresh);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

export const card = (title, ...content) => el("section.card", {}, el("h2", {}, title), content);
export const badge = (state) => el(`span.badge.${state}`, {}, state);
export const bar = (...parts) => el("div.bar", {}, parts.map(([kind, width]) => el(`span.${kind}`, { width })));
export const empty = (text) => el("p.quiet", {}, text);
export const figure = (value, label) => el("div.figure", {}, el("b", {}, value), el("span.quiet", {}, label));

export function table(headings, rows) {
  const head = el("tr", {}, headings.map((heading) => el("th", {}, heading)));
  return el("div.scroll", {}, el("table", {}, head, rows.map((cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell))))));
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

export const timeLeft = (job) => (job.state === "running" && job.seconds_per_step ? span((job.steps - job.step) * job.seconds_per_step) : null);
