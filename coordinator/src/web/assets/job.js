import { badge, bar, card, el, empty, figure, size, span, table, timeLeft } from "./parts.js";

const [WIDTH, HEIGHT, LEFT, BELOW] = [640, 250, 46, 24];
const MAX_SAMPLE_STEPS = 12;

const address = (job, file) => `api/jobs/${job.id}/files/${file.path.split("/").map(encodeURIComponent).join("/")}?${file.sha256.slice(0, 12)}`;

// Returns round axis values from zero to at least `most`.
function ticks(most) {
  const unit = 10 ** Math.floor(Math.log10(most / 4));
  const stride = unit * [1, 2, 2.5, 5, 10].find((factor) => 4 * factor * unit >= most);
  return Array.from({ length: Math.ceil(most / stride) + 1 }, (_, at) => Number((at * stride).toPrecision(3)));
}

function lossChart({ curve, steps, validation }) {
  if (curve.length < 2) return empty("The curve appears after the first steps.");
  const reach = Math.ceil(curve.length / 30);
  const smooth = curve.map(([step], at) => {
    const near = curve.slice(Math.max(0, at - reach), at + reach + 1);
    return [step, near.reduce((sum, [, loss]) => sum + loss, 0) / near.length];
  });
  const held = validation.filter(({ loss }) => loss !== null);
  const levels = ticks(Math.max(1e-9, ...smooth.map(([, loss]) => 1.25 * loss), ...held.map(({ loss }) => loss)));
  const last = Math.min(steps, 4 * curve.at(-1)[0]);
  const x = (step) => (LEFT + ((WIDTH - LEFT - 16) * step) / last).toFixed(1);
  const y = (loss) => (8 + (HEIGHT - BELOW - 8) * Math.max(0, 1 - loss / levels.at(-1))).toFixed(1);
  const line = (points) => ({ d: `M${points.map(([step, loss]) => `${x(step)},${y(loss)}`).join("L")}` });
  return [
    el("svg.chart", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "The loss by step" },
      levels.map((loss) => [
        el("line", { x1: LEFT, x2: WIDTH, y1: y(loss), y2: y(loss) }),
        el("text", { x: LEFT - 8, y: y(loss), dy: 4, "text-anchor": "end" }, loss),
      ]),
      ticks(last).filter((step) => step <= last && step % 1 === 0).map((step) => el("text", { x: x(step), y: HEIGHT - 4, "text-anchor": "middle" }, step)),
      el("path.raw", line(curve)),
      el("path.smooth", line(smooth)),
      held.map(({ step, loss }) => el("circle", { cx: x(step), cy: y(loss), r: 4 }, el("title", {}, `${loss.toPrecision(3)} at step ${step}`)))),
    legend(["work", "training"], held.length && ["exchange", "held out"]),
  ];
}

const legend = (...entries) => el("div.legend.quiet", {}, entries.filter(Boolean).map(([kind, text]) => el("span", {}, el(`i.${kind}`, {}), text)));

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
  const images = job.files.filter(({ path }) => path.startsWith("samples/"));
  if (!images.length) return empty("Sample images appear here if job.toml has prompts under [samples].");
  const all = [...new Set(images.map(({ step }) => step))].sort((a, b) => a - b);
  const steps = all.filter((_, at) => at === 0 || (all.length - 1 - at) % Math.ceil(all.length / MAX_SAMPLE_STEPS) === 0);
  const prompt = ({ path }) => path.slice(path.lastIndexOf("-"));
  const cell = (step, wanted) => {
    const file = images.find((file) => file.step === step && prompt(file) === wanted);
    return file && el("a", { href: address(job, file) }, el("img", { src: address(job, file), alt: file.path, loading: "lazy" }));
  };
  const rows = [...new Set(images.map(prompt))].sort().map((wanted) => steps.map((step) => cell(step, wanted)));
  return el("div.samples", {}, table(steps.map((step) => `step ${step}`), rows));
}

function downloads(job) {
  const row = (file) => [
    [el("a", { href: address(job, file), download: file.path.split("/").at(-1) }, file.path), file.path === job.best && badge("best")],
    size(file.size),
    file.validation_loss?.toPrecision(3),
  ];
  const models = job.files.filter(({ path }) => !path.startsWith("samples/"));
  return models.length ? table(["File", "Size", "Held-out loss"], models.map(row).reverse()) : empty("Nothing has been saved yet.");
}

export function jobPage(job) {
  const line = ({ time, text, warning }) =>
    el(warning ? "div.problem" : "div", {}, el("span.quiet", {}, `${new Date(1000 * time).toLocaleTimeString("en-GB")} `), text);
  return [
    el("section.title", {}, el("h1", {}, job.name), badge(job.state), el("span.quiet", {}, [job.id, job.owner, job.reason].filter(Boolean).join(" · "))),
    el("section.figures", {},
      figure(`${job.step} / ${job.steps}`, "steps"),
      figure(job.recent_loss?.toPrecision(3) ?? "–", "recent loss"),
      figure(job.seconds_per_step ? span(job.seconds_per_step) : "–", "a step"),
      figure(timeLeft(job) ?? "–", "left"),
      job.cost > 0 && figure(job.cost.toFixed(2), "cost")),
    el("div.columns", {}, card("Loss", lossChart(job)), card("Step time by worker", workers(job))),
    card("Samples", samples(job)),
    el("div.columns", {}, card("Log", el("div.log", {}, job.log.map(line).reverse())), card("Downloads", downloads(job))),
  ];
}
