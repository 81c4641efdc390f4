// One job's page.

import { lossChart } from "./chart.js";
import { MAX_COMPARED, badge, bar, button, card, date, dialog, el, empty, figure, labelled, legend, size, span, table, timeLeft } from "./parts.js";
import { rentalsCard } from "./renting.js";
import { act, call, encodePath, mayChange, say } from "./server.js";

const MAX_SAMPLE_STEPS = 12;

// The address that shows these new jobs.
export const pageOf = (ids) => (ids.length > MAX_COMPARED ? "" : ids.length > 1 ? ["compare", ...ids].join("/") : ids[0]);

const address = (job, file) => `api/jobs/${job.id}/files/${encodePath(file.path)}?${file.sha256.slice(0, 12)}`;
export const isAtRest = ({ state }) => !["queued", "preparing", "running"].includes(state);
export const sampleImage = (job, file, prompt) => el("a", { href: address(job, file), target: "_blank" }, el("img", { src: address(job, file), alt: prompt, loading: "lazy" }));

// Each prompt with its samples, from the earliest step. The numbers in their names count the prompts.
export function samplesByPrompt({ files, settings }) {
  const groups = Map.groupBy(files.filter(({ path }) => path.startsWith("samples/")), ({ path }) => Number(path.match(/(\d+)\.png$/)?.[1]));
  return [...groups].sort(([a], [b]) => a - b).map(([, own], at) => ({ prompt: settings.prompts[at] ?? "", files: own.sort((a, b) => a.step - b.step) }));
}

// The job with its settings, which are fetched again only when the job is resumed, since that alone changes them.
export async function loadJob(id, earlier) {
  const job = await call(`jobs/${id}`);
  const isSame = earlier?.steps === job.steps && isAtRest(earlier) === isAtRest(job);
  const settings = isSame ? earlier.settings : await call(`jobs/${id}/settings`).catch((error) => ({ values: {}, prompts: [], toml: error.message }));
  return { ...job, settings };
}

function workers({ workers, seconds_per_step }) {
  if (!workers.length) return empty("No device has been chosen yet.");
  const working = workers.filter(({ share }) => share);
  const slowest = Math.max(0, ...working.map(({ compute_seconds }) => compute_seconds));
  const whole = Math.max(seconds_per_step ?? 0, slowest);
  const samples = Math.max(1, workers.reduce((sum, worker) => sum + worker.samples, 0));
  const row = (worker) => el("div.worker", {},
    el("div.spread", {},
      el("b", {}, worker.name, el("span.quiet", {}, ` ${worker.device}`)),
      el("span", {}, `${Math.round((100 * worker.samples) / samples)}% of the images`)),
    worker.share > 0 && whole > 0 &&
      bar(["work", worker.compute_seconds / whole], ["room", (slowest - worker.compute_seconds) / whole], ["exchange", 1 - slowest / whole]),
    el("div.spread.quiet", {},
      el("span", {}, worker.share ? `share ${worker.share}, in ${span(worker.compute_seconds)}` : `${worker.samples} images`),
      el("span", {}, `peak ${size(worker.peak_bytes)}`)));
  return [workers.map(row), working.length > 0 && legend(["work", "computing"], ["room", "waiting"], ["exchange", "exchange and update"])];
}

function samples(job) {
  const prompts = samplesByPrompt(job);
  if (!prompts.length) return empty("Sample images appear here if the job has sample prompts.");
  const all = [...new Set(prompts.flatMap(({ files }) => files.map(({ step }) => step)))].sort((a, b) => a - b);
  const steps = all.filter((_, at) => at === 0 || (all.length - 1 - at) % Math.ceil(all.length / MAX_SAMPLE_STEPS) === 0);
  const row = ({ prompt, files }) => {
    const shown = steps.map((step) => files.find((file) => file.step === step));
    return [el("h3", {}, prompt), table(steps.map((step) => `step ${step}`), [shown.map((file) => file && sampleImage(job, file, prompt))])];
  };
  return el("div.samples", {}, prompts.map(row));
}

function downloads(job) {
  const row = (file) => [
    [el("a", { href: address(job, file), download: file.path.split("/").at(-1) }, file.path), " ", file.path === job.best && badge("best")],
    el("span.whole", {}, size(file.size)),
    file.validation_loss?.toPrecision(3),
  ];
  const models = job.files.filter(({ path }) => !path.startsWith("samples/"));
  return models.length ? table(["File", "Size", job.best && "Held-out loss"], models.map(row).reverse()) : empty("Nothing has been saved yet.");
}

function actions(job) {
  const target = { job: job.id };
  async function pause() {
    say("Saving a checkpoint…");
    const { state, step } = await act("pause", target);
    say(`${job.name} is ${state} at step ${step}.`);
  }
  const extend = () =>
    dialog(`Extend ${job.name}`, [
      labelled("Total steps", el("input", { name: "steps", type: "number", min: 1, required: true, value: Math.ceil(1.5 * job.steps) }), `It has taken ${job.step}.`),
      job.cost > 0 && labelled("New limit for its whole cost", el("input", { name: "cost", type: "number", min: 0, step: "any" }), "Leave it empty to keep the limit."),
    ], "Extend", async ({ steps, cost }) => {
      if (!isAtRest(job)) await act("pause", target);
      await act("resume", { ...target, steps: Number(steps), max_cost: cost ? Number(cost) : null });
    });
  const rerun = () =>
    dialog(`Rerun ${job.name}`, [
      labelled("Name", el("input", { name: "name", required: true, value: job.name.replace(/(?:-(\d+))?$/, (_, number) => `-${Number(number ?? 1) + 1}`) })),
      labelled("Changes, one KEY=VALUE on each line", el("textarea", { name: "set", rows: 4, placeholder: "train.learning_rate=2e-4\nsweep.lora.rank=8,16,32" }),
        "The new job has the same model, images and captions."),
    ], "Rerun", async ({ name, set }) => {
      const changes = [...(name === job.name ? [] : [`name=${JSON.stringify(name)}`]), ...set.split("\n").filter((line) => line.trim())];
      const { jobs, warnings } = await act("rerun", { ...target, set: changes });
      say(warnings.join("\n"));
      location.hash = pageOf(jobs);
    });
  const cancel = () => dialog(`Cancel ${job.name}?`, empty("What it has saved stays, and it can be resumed from its last checkpoint."), "Cancel the job", () => act("cancel", target));
  const remove = () =>
    dialog(`Delete ${job.name}?`, empty("Its models, samples and checkpoints are deleted for good."), "Delete", async () => {
      const { freed_bytes } = await call("actions", "POST", { action: "remove", ...target });
      say(`Deleted ${job.name}, which freed ${size(freed_bytes)}.`);
      location.hash = "";
    });
  const [isOwn, atRest, trains] = [mayChange(job), isAtRest(job), job.steps > 0];
  const toggle = atRest ? button("Resume", () => act("resume", target), { id: "pause" }) : button("Pause", pause, { id: "pause" });
  return el("div.row.actions", {},
    isOwn && trains && job.state !== "succeeded" && toggle,
    isOwn && trains && button("Extend", extend),
    trains && button("Rerun", rerun),
    isOwn && (!atRest || job.state === "paused") && button("Cancel", cancel),
    isOwn && atRest && button("Delete", remove));
}

function render(job) {
  const line = ({ time, text, warning }) =>
    el(warning ? "div.problem" : "div", {}, el("span.quiet", {}, `${new Date(1000 * time).toLocaleTimeString("en-GB")} `), text);
  return [
    el("section.title", {},
      el("h1", {}, job.name), badge(job.state), el("span.quiet", {}, [job.id, job.owner, date(job.submitted_at)].join(" · ")), actions(job)),
    job.reason && el(job.state === "failed" ? "p.problem" : "p.quiet", {}, job.reason),
    el("section.figures", {},
      figure(`${job.step} / ${job.steps}`, "steps"),
      figure(job.recent_loss?.toPrecision(3) ?? "–", "recent loss"),
      figure(job.seconds_per_step ? span(job.seconds_per_step) : "–", "a step"),
      figure(timeLeft(job) ?? "–", "left"),
      figure(size(job.stored_bytes), "on disk"),
      job.cost > 0 && figure(job.cost.toFixed(2), "cost")),
    el("div.columns", {},
      el("div.stack", {},
        card("Loss", lossChart([job], 640), job.best && legend(["series-0", "training"], ["series-1", "held out"])),
        card("Step time by worker", workers(job))),
      card("Downloads", downloads(job))),
    job.rentals.length > 0 && rentalsCard(job.rentals),
    card("Samples", samples(job)),
    el("div.columns", {},
      card("Log", el("div.log", { tabindex: 0 }, job.log.map(line).reverse())),
      card("Settings", el("pre.log", { tabindex: 0 }, job.settings.toml))),
  ];
}

export function jobPage(id) {
  let job;
  return { load: async () => (job = await loadJob(id, job)), render: () => render(job), title: () => job.name };
}
