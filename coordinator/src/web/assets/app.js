import { jobPage } from "./job.js";
import { badge, bar, card, el, empty, figure, size, table, timeLeft, update } from "./parts.js";

const REFRESH_MILLISECONDS = 1000;
const jobLink = (id, text) => el("a", { href: `#${encodeURIComponent(id)}` }, text);

function deviceCard(agent, device, jobs) {
  const job = jobs.find(({ id }) => id === device.job);
  const worker = job?.workers.find(({ name, device: own }) => name === agent.name && own === device.device);
  const used = worker ? worker.peak_bytes || worker.predicted_bytes : 0;
  const state = device.set_aside ? "quarantined" : agent.draining ? "draining" : device.job ? "busy" : "idle";
  const link = `${Math.round(agent.bytes_per_second / 125e3).toLocaleString("en")} Mbit/s`;
  return el("div.device", {},
    el("div.spread", {}, el("b", {}, agent.name, el("span.quiet", {}, ` ${device.device}`)), badge(state)),
    el("div.quiet", {}, device.model),
    bar(["work", used / device.total_bytes], ["room", Math.max(0, device.usable_bytes - used) / device.total_bytes]),
    el("div.spread.quiet", {},
      el("span", {}, used ? `${size(used)} of ${size(device.usable_bytes)}` : `${size(device.usable_bytes)} usable`),
      el("span", {}, [agent.site, link].filter(Boolean).join(" · "))),
    device.set_aside ? el("div.problem", {}, device.set_aside) : device.job && jobLink(device.job, job?.name ?? device.job));
}

function jobRow(job) {
  const left = timeLeft(job);
  return [
    jobLink(job.id, job.name),
    job.owner,
    badge(job.state),
    el("div.progress", {}, bar(["work", job.step / Math.max(job.steps, 1)]), el("span.quiet", {}, `${job.step} / ${job.steps}`)),
    el("span.quiet", {}, job.reason ?? (left && `${left} left`)),
  ];
}

function overviewPage({ agents, jobs, more_jobs }) {
  const devices = agents.flatMap((agent) => agent.devices.map((device) => [agent, device]));
  const count = (...states) => jobs.filter(({ state }) => states.includes(state)).length;
  return [
    el("section.figures", {},
      figure(`${devices.filter(([, device]) => device.job).length} / ${devices.length}`, "devices in use"),
      figure(size(devices.reduce((sum, [, device]) => sum + device.usable_bytes, 0)), "usable memory"),
      figure(count("running", "preparing"), "running"),
      figure(count("queued"), "queued")),
    card("Devices", devices.length
      ? el("div.devices", {}, devices.map(([agent, device]) => deviceCard(agent, device, jobs)))
      : empty("No agent is connected. Run `coord agent` on a machine with a GPU.")),
    card("Jobs",
      jobs.length ? table(["Name", "Owner", "State", "Steps", ""], jobs.map(jobRow)) : empty("There are no jobs yet. Run `coord submit job.toml`."),
      more_jobs > 0 && empty(`${more_jobs} more jobs are not shown. Run \`coord jobs\` to list them all.`)),
  ];
}

async function refresh() {
  const [hash, notice] = [location.hash, document.querySelector("#notice")];
  const id = hash.slice(1).replace(/[^0-9a-f]/g, "");
  try {
    const response = await fetch(id ? `api/jobs/${id}` : "api/overview");
    if (response.status === 401) return location.reload();
    if (!response.ok) throw new Error(await response.text());
    const answer = await response.json();
    if (hash !== location.hash) return;
    update(document.querySelector("main"), id ? jobPage(answer) : overviewPage(answer));
    document.title = id ? `${answer.name} · coord` : "coord";
    if (!id) document.querySelector("#user").textContent = answer.user;
    notice.textContent = "";
  } catch (error) {
    notice.textContent = error instanceof TypeError ? "The coordinator is not responding; retrying." : error.message;
  }
}

addEventListener("hashchange", refresh);
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MILLISECONDS));
}
