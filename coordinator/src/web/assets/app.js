// Chooses the page by the address's fragment, and keeps it up to date. A page has `load`, `render` and `title`.

import { comparePage } from "./compare.js";
import { draftPage } from "./draft.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { machinesPage } from "./machines.js";
import { el, empty, update } from "./parts.js";
import { say, sleep, user } from "./server.js";

const REFRESH_MILLISECONDS = 1000;
const LINKS = [["", "Jobs"], ["new", "New job"], ["machines", "Machines"]];
const [main, notice] = [document.querySelector("main"), document.querySelector("#notice")];
let page;

function open() {
  const [name, ...rest] = location.hash.slice(1).split("/");
  const id = (text) => text.replace(/[^0-9a-f]/g, "");
  const pages = { "": jobsPage, new: draftPage, machines: machinesPage, compare: () => comparePage(rest.map(id).filter(Boolean)) };
  page = Object.hasOwn(pages, name) ? pages[name]() : jobPage(id(name) || "0");
  update(document.querySelector("nav"), LINKS.map(([to, text]) => el("a", { href: `#${to}`, "aria-current": to === name && "page" }, text)));
  main.replaceChildren(empty("Loading…"));
}

function draw() {
  if (!page.isLoaded) return;
  const { id, selectionStart, selectionEnd } = document.activeElement;
  update(main, page.render());
  document.title = [page.title(), "coord"].filter(Boolean).join(" · ");
  // An element that has moved within a list is a new one.
  const moved = id && document.activeElement.id !== id && document.getElementById(id);
  if (moved) moved.focus({ preventScroll: true });
  if (moved && typeof selectionStart === "number") moved.setSelectionRange(selectionStart, selectionEnd);
}

async function refresh() {
  const loading = page;
  try {
    await loading.load();
    loading.isLoaded = true;
    notice.textContent = "";
    draw();
  } catch (error) {
    if (loading !== page) return;
    if (notice.textContent !== error.message) notice.textContent = error.message;
    if (!page.isLoaded) update(main, [empty(error.message)]);
  }
}

addEventListener("redraw", draw);
addEventListener("refresh", refresh);
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  say(event.reason.message, true);
});
addEventListener("hashchange", () => {
  open();
  main.focus({ preventScroll: true });
  refresh();
});
// The browser would leave the page to show a file that is dropped beside the drop zone.
for (const name of ["dragover", "drop"]) addEventListener(name, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());

document.querySelector("#user").textContent = user;
open();
for (;;) {
  if (!document.hidden) await refresh();
  await sleep(REFRESH_MILLISECONDS);
}
