// Renting: the offers for a new job, and the machines that are rented now.

import { badge, button, card, dialog, el, empty, figure, jobLink, labelled, redraw, size, span, table, withCode } from "./parts.js";
import { act, call, mayChange, say } from "./server.js";

export const MAX_COST = "cluster.max_cost";
const SHOWN_CHOICES = 6;
const STALE_MILLISECONDS = 20000;
// This is not saved with the draft, so that a later visit cannot spend money by accident.
const wish = { isOn: false, hours: "", noSpot: false };
let offers = { at: 0 };

export const dollars = (amount) => `$${amount.toFixed(2)}`;
export const spending = ({ rentals, price_per_hour }) => rentals.length > 0 && figure(el("a", { href: "#machines" }, dollars(price_per_hour)), "an hour for rented machines");

// The body of the request that starts the draft, or null if it rents nothing.
export const rentRequest = () => (wish.isOn ? { deadline_seconds: wish.hours === "" ? null : 3600 * Number(wish.hours) || 0, no_spot: wish.noSpot } : null);
export const forgetWish = () => (wish.isOn = false);

export async function loadOffers({ view }) {
  if (!wish.isOn || !view.plan) return;
  const question = JSON.stringify([rentRequest(), view.job_toml, view.files]);
  if (offers.question === question && Date.now() - offers.at < STALE_MILLISECONDS) return;
  offers = { ...offers, question, at: Date.now() };
  const plan = await call("draft/offers", "POST", rentRequest()).catch(({ message }) => ({ choices: [], warnings: [], reason: message, refused: true }));
  if (offers.question === question) offers.plan = plan;
}

function choiceRow({ offer, own_devices, total_seconds, cost, left_out, chosen }) {
  const details = offer ? [size(offer.memory_bytes), `${dollars(offer.price_per_hour)} an hour`, own_devices.length > 0 && "beside your own"] : own_devices;
  return el("div.device", {},
    el("div.spread", {}, el("b", {}, offer?.description ?? "Your own devices"), chosen && badge("chosen")),
    el("div.spread", {}, el("span", {}, `about ${span(total_seconds)}`), el("span", {}, dollars(cost))),
    el("small.quiet", {}, withCode([...details, left_out].filter(Boolean).join(" · "))));
}

export function rentSection(draft, renting) {
  if (!renting?.limit_per_hour) return null;
  if (renting.obstacle) return empty(withCode(renting.obstacle));
  const set = (name, read) => ({ target }) => {
    wish[name] = read(target);
    offers = { at: 0 };
    redraw();
    dispatchEvent(new Event("refresh"));
  };
  const checkbox = (id, name, text) => el("label.row", {}, el("input", { id, type: "checkbox", checked: wish[name], onchange: set(name, ({ checked }) => checked) }), text);
  const { plan } = offers;
  return el("div.stack", { id: "renting" },
    checkbox("rent", "isOn", "Rent a GPU"),
    wish.isOn && [
      labelled("Spend at most (US dollars)", el("input", { id: "rent-max-cost", inputmode: "decimal", value: draft.value(MAX_COST) ?? "", onchange: draft.flush,
        oninput: ({ target }) => draft.setKey(MAX_COST, target.value.trim() || null) }), draft.view.job?.count > 1 && "For each job of the sweep."),
      labelled("Finish within (hours)", el("input", { id: "rent-hours", inputmode: "decimal", placeholder: "no deadline", value: wish.hours,
        oninput: set("hours", ({ value }) => value.trim().replace(",", ".")) })),
      checkbox("rent-no-spot", "noSpot", "No spot machines"),
      !plan ? empty(draft.view.plan ? "Asking for offers…" : "The offers appear when the job is complete.") : [
        plan.choices.filter(({ chosen }, at) => chosen || at < SHOWN_CHOICES).map(choiceRow),
        el(plan.refused ? "p.problem" : "p", { id: "rent-reason" }, plan.refused ? "It cannot rent: " : "The choice: ", withCode(plan.reason)),
        plan.warnings.map((text) => el("p.warning", {}, withCode(text))),
      ],
      empty("The machine's host can see your images."),
    ]);
}

export function rentalsCard(rentals, summary) {
  function row(rental) {
    const { name, job, offer, state, reason, seconds, cost } = rental;
    const end = () => dialog(`End ${name}?`, empty("Its job saves its progress, and rents no other machine until it is resumed."), "End the rental", async () => {
      say(`${name} is deleted. It has cost about ${dollars((await act("end_rental", { rental: name })).cost)}.`);
    });
    return [
      el("div.name", {}, offer.description, el("small.quiet", {}, name)),
      jobLink(job, job),
      [badge(state), el("small.quiet.reason", {}, withCode(reason ?? ""))],
      ...[dollars(offer.price_per_hour), span(seconds), dollars(cost)].map((text) => el("span.whole", {}, text)),
      state !== "ended" && mayChange(rental) && button("End", end, { "aria-label": `End ${name}` }),
    ];
  }
  return card("Rented machines", summary, rentals.length > 0 && table(["Machine", "Job", "State", "An hour", "Time", "Cost", ""], rentals.map(row)));
}

export function spendingCard({ rentals, price_per_hour, limit_per_hour, warnings }) {
  return (limit_per_hour > 0 || rentals.length > 0) && rentalsCard(rentals, [
    empty(`${dollars(price_per_hour)} an hour is being spent, of at most ${dollars(limit_per_hour)}.`),
    warnings.map((text) => el("p.warning", {}, text)),
  ]);
}
