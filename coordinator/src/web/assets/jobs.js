// The list of jobs, under the cluster's main figures.

import { MAX_COMPARED, badge, bar, button, card, counted, date, dialog, el, empty, figure, jobLink, options, pager, redraw, size, table, timeLeft } from "./parts.js";
import { spending } from "./renting.js";
import { act, call, say, user } from "./server.js";

const STATES = ["queued", "preparing", "running", "paused", "succeeded", "failed", "cancelled"];
// These outlast a visit to a job's page.
const query = { name: "", state: "", page: 0 };
const selected = new Set();

function filter(change) {
  Object.assign(query, { page: 0 }, change);
  dispatchEvent(new Event("refresh"));
}

function checkbox(ids, label, id) {
  function onchange({ target }) {
    ids.forEach((id) => (target.checked ? selected.add(id) : selected.delete(id)));
    redraw();
  }
  return el("input", { id, type: "checkbox", "aria-label": label, checked: ids.every((id) => selected.has(id)), onchange });
}

function row(job) {
  const left = timeLeft(job);
  return [
    checkbox([job.id], `Select ${job.name}`, `select-${job.id}`),
    el("div.name", {}, jobLink(job.id, job.name), el("small.quiet", {}, `${job.id} · ${job.owner}`)),
    [badge(job.state), el("small.quiet.reason", {}, job.reason ?? (left && `${left} left`))],
    job.steps === 0 ? empty("only samples") : el("div.progress", {}, bar(["work", job.step / job.steps]), el("span.quiet", {}, `${job.step} / ${job.steps}`)),
    ...[date(job.submitted_at), job.recent_loss?.toPrecision(3) ?? "–", job.cost ? job.cost.toFixed(2) : "–", size(job.stored_bytes)].map((text) => el("span.whole", {}, text)),
  ];
}

function removeSelected() {
  dialog(`Delete ${counted(selected.size, "job")}?`, empty("Their models, samples and checkpoints are deleted for good."), "Delete", async () => {
    let [count, freed, refusal] = [0, 0, null];
    for (const job of [...selected]) {
      try {
        freed += (await act("remove", { job })).freed_bytes;
        count += 1;
      } catch (error) {
        refusal ??= error;
      }
      selected.delete(job);
    }
    say(`Deleted ${counted(count, "job")}, which freed ${size(freed)}. ${refusal?.message ?? ""}`, Boolean(refusal));
  });
}

function toolbar() {
  const canCompare = selected.size > 1 && selected.size <= MAX_COMPARED;
  return el("div.row.toolbar", {},
    el("input", { id: "search", type: "search", placeholder: "Name or id", "aria-label": "Search by name or id", value: query.name, oninput: ({ target }) => filter({ name: target.value }) }),
    el("select", { "aria-label": "State", value: query.state, onchange: ({ target }) => filter({ state: target.value }) }, options([["", "Any state"], ...STATES.map((state) => [state, state])])),
    el("label.row", {}, el("input", { type: "checkbox", checked: "owner" in query, onchange: ({ target }) => filter(target.checked ? { owner: user } : (delete query.owner, {})) }), "Only mine"),
    el("div.row.actions", {},
      el("span.quiet", {}, selected.size ? `${selected.size} selected` : ""),
      button("Compare", () => (location.hash = ["compare", ...selected].join("/")), { disabled: !canCompare, title: `Select 2 to ${MAX_COMPARED} jobs` }),
      button("Delete", removeSelected, { disabled: !selected.size })));
}

function render({ agents, renting, jobs, counts, stored_bytes, page, pages }) {
  const devices = agents.flatMap((agent) => agent.devices);
  const headings = [checkbox(jobs.map(({ id }) => id), "Select all on this page"), "Name", "State", "Steps", "Submitted", "Loss", "Cost", "Disk"];
  const list = [toolbar(), jobs.length ? table(headings, jobs.map(row)) : empty("No job matches."), pager(page, pages, (page) => filter({ page }))];
  return [
    el("section.title", {}, el("h1", {}, "Jobs"), el("a.button.primary.actions", { href: "#new" }, "New job")),
    el("section.figures", {},
      figure(el("a", { href: "#machines" }, `${devices.filter(({ job }) => job).length} / ${devices.length}`), "devices in use"),
      figure(counts.running + counts.preparing, "running"),
      figure(counts.queued, "queued"),
      figure(size(stored_bytes), "of results and checkpoints"),
      spending(renting)),
    Object.values(counts).some(Boolean) ? el("section.card", {}, list) : card("There are no jobs yet", empty("Choose “New job”, and drop in some photos.")),
  ];
}

export function jobsPage() {
  let overview;
  async function load() {
    const asked = `${new URLSearchParams(query)}`;
    const answer = await call(`overview?${asked}`);
    if (!overview || asked === `${new URLSearchParams(query)}`) overview = answer;
  }
  return { load, render: () => render(overview), title: () => "" };
}
