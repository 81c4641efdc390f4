// Several jobs side by side.

import { lossChart } from "./chart.js";
import { loadJob, sampleImage, samplesByPrompt } from "./job.js";
import { MAX_COMPARED, badge, card, el, empty, jobLink, legend, size, table, valueText } from "./parts.js";

function differences(jobs, headings) {
  const keys = [...new Set(jobs.flatMap(({ settings }) => Object.keys(settings.values)))].filter((key) => key !== "name").sort();
  const rows = keys.map((key) => [key, jobs.map(({ settings }) => valueText(settings.values[key]) || "–")]).filter(([, values]) => new Set(values).size > 1);
  if (!rows.length) return empty("Their settings are the same. Their images or captions may still differ.");
  return el("div.differences", {}, table(["Key", ...headings()], rows.map(([key, values]) => [el("code", {}, key), ...values])));
}

function samples(jobs, headings) {
  const rows = new Map();
  jobs.forEach((job, column) =>
    samplesByPrompt(job).forEach(({ prompt, files }, at, all) => {
      // A job can have one prompt with several seeds.
      const key = `${all.slice(0, at).filter((other) => other.prompt === prompt).length} ${prompt}`;
      if (!rows.has(key)) rows.set(key, { prompt, cells: jobs.map(() => null) });
      rows.get(key).cells[column] = [sampleImage(job, files.at(-1), prompt), el("small.quiet", {}, `step ${files.at(-1).step}`)];
    }));
  if (!rows.size) return empty("None of these jobs has a sample yet.");
  return el("div.samples.large", {}, [...rows.values()].map(({ prompt, cells }) => [el("h3", {}, prompt), table(headings(), [cells])]));
}

function render(jobs) {
  const hasTwin = (job) => jobs.some((other) => other !== job && other.name === job.name);
  const name = (job) => (hasTwin(job) ? `${job.name} (${job.id})` : job.name);
  const headings = () => jobs.map((job, at) => legend([`series-${at}`, jobLink(job.id, name(job))]));
  const lowest = ({ validation, best }) => validation.find(({ file }) => best && file === best)?.loss.toPrecision(3) ?? "–";
  const summary = (job, heading) =>
    [heading, badge(job.state), `${job.step} / ${job.steps}`, job.recent_loss?.toPrecision(3) ?? "–", lowest(job), job.cost ? job.cost.toFixed(2) : "–", size(job.stored_bytes)];
  return [
    el("section.title", {}, el("h1", {}, "Compare jobs")),
    card("Loss", lossChart(jobs, 1150),
      el("div.whole", {}, table(["Job", "State", "Steps", "Recent loss", "Lowest held-out loss", "Cost", "Disk"], headings().map((heading, at) => summary(jobs[at], heading))))),
    card("Settings that differ", differences(jobs, headings)),
    card("Latest samples", samples(jobs, headings)),
  ];
}

export function comparePage(ids) {
  let jobs = [];
  return {
    load: async () => (jobs = await Promise.all(ids.slice(0, MAX_COMPARED).map((id, at) => loadJob(id, jobs[at])))),
    render: () => render(jobs),
    title: () => "Compare jobs",
  };
}
