import { byId } from "./dom.js";

let key = sessionStorage.getItem("key") ?? "";
let askingForKey = null;

function askForKey() {
  askingForKey ??= new Promise((resolve) => {
    const form = byId("key-form");
    if (key) form.querySelector("label").textContent = "That key was not accepted. Enter the server's API key";
    form.hidden = false;
    byId("key").focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      key = String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim()));
      sessionStorage.setItem("key", key);
      form.hidden = true;
      askingForKey = null;
      resolve();
    };
  });
  return askingForKey;
}

// `body` is text, a file, or an object to send as JSON. Paths are relative, so a proxy may add a prefix.
export async function request(path, body, signal) {
  if (body !== undefined && typeof body !== "string" && !(body instanceof Blob)) body = JSON.stringify(body);
  for (;;) {
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const response = await fetch(path, { method: body === undefined ? "GET" : "POST", body, headers, signal });
    if (response.ok) return response;
    if (response.status === 401) {
      await askForKey();
    } else if (response.status === 429) {
      await new Promise((resolve) => setTimeout(resolve, 1000 * response.headers.get("Retry-After")));
    } else {
      const reply = await response.json().catch(() => null);
      throw new Error(reply?.error?.message ?? `the server answered ${response.status}`);
    }
  }
}

export const json = async (...details) => (await request(...details)).json();
