// The agents and their devices, and the tokens with which they join.

import { badge, bar, button, card, date, dialog, el, empty, jobLink, labelled, size, table } from "./parts.js";
import { spendingCard } from "./renting.js";
import { act, call, role, say } from "./server.js";

function deviceCard(agent, device, jobs) {
  const job = jobs.find(({ id }) => id === device.job);
  const worker = job?.workers.find(({ name, device: own }) => name === agent.name && own === device.device);
  const used = worker ? worker.peak_bytes || worker.predicted_bytes : 0;
  const state = device.set_aside ? "quarantined" : agent.draining ? (device.job ? "draining" : "drained") : device.job ? "busy" : "idle";
  return el("div.device", {},
    el("div.spread", {}, el("b", {}, device.device), badge(state)),
    el("div.quiet", {}, device.model),
    bar(["work", used / device.total_bytes], ["room", Math.max(0, device.usable_bytes - used) / device.total_bytes]),
    el("div.spread.quiet", {},
      el("span", {}, used ? `${size(used)} of ${size(device.usable_bytes)}` : `${size(device.usable_bytes)} usable`),
      el("span", {}, device.price_per_hour > 0 && `${Number(device.price_per_hour.toPrecision(3))} an hour`)),
    device.set_aside ? el("div.problem", {}, device.set_aside) : device.job && jobLink(device.job, job?.name ?? device.job));
}

function agentCard(agent, jobs) {
  const undo = agent.draining || agent.devices.some(({ set_aside }) => set_aside);
  async function drain() {
    await act("drain", { agent: agent.name, undo });
    say(undo ? `${agent.name} takes work again.` : `${agent.name} is idle, and can be turned off.`);
  }
  const link = `${Math.round(agent.bytes_per_second / 125e3).toLocaleString("en")} Mbit/s`;
  return el("section.card.stack", {},
    el("div.title", {},
      el("h2", {}, agent.name),
      el("span.quiet", {}, [agent.address, agent.site, agent.rented_for && "rented", link].filter(Boolean).join(" · ")),
      role === "admin" && el("div.actions", {}, button(undo ? "Take work again" : "Drain", drain))),
    el("div.devices", {}, agent.devices.map((device) => deviceCard(agent, device, jobs))));
}

function showCommand({ token, addresses }) {
  const command = el("pre.command", { tabindex: 0 }, `COORD_TOKEN=${token} coord agent --setup`);
  // Without TLS, only a page on this machine has a clipboard.
  async function copy({ target }) {
    getSelection().selectAllChildren(command);
    await navigator.clipboard?.writeText(command.textContent);
    target.textContent = navigator.clipboard ? "Copied" : "Now press Ctrl-C";
  }
  dialog("Run this on the new machine", [
    command,
    el("div", {}, button("Copy", copy)),
    empty(`The machine needs coord, and must reach ${addresses.join(" or ")}. The token is not shown again.`),
  ]);
}

function addMachine() {
  const name = labelled("A name for its token", el("input", { name: "name", required: true, maxlength: 100, placeholder: "attic-rig" }), "With it you can revoke this machine alone.");
  dialog("Add a machine", name, "Make a token", async ({ name }) => {
    const answer = await act("add_machine", { name: name.trim() });
    setTimeout(() => showCommand(answer));
  });
}

function tokenRow({ id, name, created_at }) {
  const revoke = () => dialog(`Revoke ${name}?`, empty("The agents that use it are disconnected at once."), "Revoke", () => act("revoke", { token: id }));
  return [name, date(created_at), button("Revoke", revoke, { "aria-label": `Revoke ${name}` })];
}

export function machinesPage() {
  let overview, tokens;
  return {
    load: async () => ([overview, tokens] = await Promise.all([call("overview"), role === "admin" && call("tokens")])),
    render: () => [
      el("section.title", {}, el("h1", {}, "Machines"),
        el("div.actions", {}, tokens ? el("button.primary", { onclick: addMachine }, "Add a machine") : empty("An admin can add and drain machines."))),
      el("div.stack", {}, overview.agents.length ? overview.agents.map((agent) => agentCard(agent, overview.active)) : card("No machine is connected", empty("Jobs wait until one is."))),
      spendingCard(overview.renting),
      tokens && card("Machines' tokens", table(["Name", "Made", ""], tokens.filter(({ role }) => role === "agent").map(tokenRow))),
    ],
    title: () => "Machines",
  };
}
