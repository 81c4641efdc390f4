// Requests to the coordinator, and the messages about them.

const MESSAGE_MILLISECONDS = 8000;
let hiding;

export class Unreachable extends Error {
  message = "The coordinator is not responding; retrying.";
}

export const encodePath = (path) => path.split("/").map(encodeURIComponent).join("/");

export async function call(path, method = "GET", body) {
  // The coordinator refuses a change without this header, which another site cannot add.
  const headers = { "X-Coord-Page": "1", "Content-Type": body instanceof ArrayBuffer ? "application/octet-stream" : "application/json" };
  const response = await fetch(`api/${path}`, { method, headers, body: body instanceof ArrayBuffer ? body : JSON.stringify(body) }).catch(() => null);
  if (!response || response.status === 502 || response.status === 504) throw new Unreachable();
  if (response.status === 401) location.reload();
  if (!response.ok) throw new Error(response.status === 401 ? "Sign in again." : await response.text());
  return response.json();
}

export async function act(action, fields) {
  const answer = await call("actions", "POST", { action, ...fields });
  dispatchEvent(new Event("refresh"));
  return answer;
}

export function say(text, isProblem = false) {
  const message = document.querySelector("#message");
  message.textContent = text;
  message.className = isProblem ? "problem" : "";
  clearTimeout(hiding);
  hiding = setTimeout(() => (message.textContent = ""), MESSAGE_MILLISECONDS);
}

export const sleep = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

// Who is signed in.
export const { user, role } = await call("overview");
export const mayChange = (job) => role === "admin" || job.owner === user;
