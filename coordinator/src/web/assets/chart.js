import { el, empty } from "./parts.js";

const [HEIGHT, LEFT, BELOW] = [250, 46, 24];

// Returns round axis values from zero to at least `most`.
function ticks(most) {
  const unit = 10 ** Math.floor(Math.log10(most / 4));
  const stride = unit * [1, 2, 2.5, 5, 10].find((factor) => 4 * factor * unit >= most);
  return Array.from({ length: Math.ceil(most / stride) + 1 }, (_, at) => Number((at * stride).toPrecision(3)));
}

function smooth(curve) {
  const reach = Math.ceil(curve.length / 30);
  return curve.map(([step], at) => {
    const near = curve.slice(Math.max(0, at - reach), at + reach + 1);
    return [step, near.reduce((sum, [, loss]) => sum + loss, 0) / near.length];
  });
}

// The jobs' losses by step, at most `widest` units wide. A job's colour is that of the class `series-N`.
export function lossChart(jobs, widest) {
  const series = jobs
    .map(({ curve, steps, validation }, at) => ({ at, curve, steps, smooth: smooth(curve), held: validation.filter(({ loss }) => loss !== null) }))
    .filter(({ curve }) => curve.length > 1);
  if (!series.length) return empty("The curve appears after the first steps.");
  const width = Math.min(widest, innerWidth - 64);
  const levels = ticks(Math.max(1e-9, ...series.flatMap(({ smooth, held }) => [...smooth.map(([, loss]) => 1.25 * loss), ...held.map(({ loss }) => loss)])));
  const last = Math.max(...series.map(({ steps, curve }) => Math.min(steps, 4 * curve.at(-1)[0])));
  const x = (step) => (LEFT + ((width - LEFT - 16) * step) / last).toFixed(1);
  const y = (loss) => (8 + (HEIGHT - BELOW - 8) * Math.max(0, 1 - loss / levels.at(-1))).toFixed(1);
  const line = (points) => ({ d: `M${points.map(([step, loss]) => `${x(step)},${y(loss)}`).join("L")}` });
  return el("svg.chart", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": "The loss by step" },
    levels.map((loss) => [
      el("line", { x1: LEFT, x2: width, y1: y(loss), y2: y(loss) }),
      el("text", { x: LEFT - 8, y: y(loss), dy: 4, "text-anchor": "end" }, loss),
    ]),
    ticks(last).filter((step) => step <= last && step % 1 === 0).map((step) => el("text", { x: x(step), y: HEIGHT - 4, "text-anchor": "middle" }, step)),
    series.map(({ at, curve, smooth, held }) => [
      jobs.length === 1 && el(`path.raw.series-${at}`, line(curve)),
      el(`path.smooth.series-${at}`, line(smooth)),
      held.map(({ step, loss }) =>
        el(`circle.series-${jobs.length === 1 ? 1 : at}`, { cx: x(step), cy: y(loss), r: 4 }, el("title", {}, `${loss.toPrecision(3)} at step ${step}`))),
    ]));
}
