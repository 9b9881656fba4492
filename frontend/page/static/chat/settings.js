// The system prompt and the sampling fields. What the user leaves alone is left to the server.

import { byId, element } from "../dom.js";
import { onPoll } from "../shell/monitor.js";
import { keptInBrowser } from "../storage.js";

const SLIDERS = {
  temperature: { label: "Temperature", min: 0, max: 2, step: 0.05 },
  top_p: { label: "Top-p", min: 0, max: 1, step: 0.01 },
  top_k: { label: "Top-k", min: 0, max: 200, step: 1 },
  min_p: { label: "Min-p", min: 0, max: 1, step: 0.01 },
  repetition_penalty: { label: "Repetition penalty", min: 1, max: 2, step: 0.01 },
};

const form = byId("settings");
const chosen = keptInBrowser("settings", {});
let modelDefaults = {};

/** `system`, and fields of the request. */
export const readSettings = () => chosen.get();

function slider([name, { label, ...range }]) {
  const input = element("input", { type: "range", id: name, name, ...range });
  const value = element("span", { "aria-hidden": true });
  return element("div", { class: "slider" }, element("label", { for: name }, label), value, input);
}

function showSliders() {
  for (const [name, { min, max }] of Object.entries(SLIDERS)) {
    const input = form.elements[name];
    const value = chosen.get()[name] ?? modelDefaults[name];
    input.value = value ?? min;
    input.style.setProperty("--filled", `${(100 * (input.value - min)) / (max - min)}%`);
    input.previousSibling.textContent = name === "top_k" && value <= 0 ? "off" : (value ?? "");
  }
}

function showAll() {
  for (const field of form.querySelectorAll("[name]")) field.value = chosen.get()[field.name] ?? "";
  showSliders();
}

function onInput({ target: { name, type, value } }) {
  const parsed = type === "range" || type === "number" ? Number(value) : value;
  chosen.set({ ...chosen.get(), [name]: value === "" ? undefined : parsed });
  showSliders();
}

/** On a narrow screen the settings take the conversation's place. */
export function showSettings(isShown) {
  byId("show-settings").ariaExpanded = isShown;
  byId("chat-view").classList.toggle("with-settings", isShown);
}

byId("sliders").append(...Object.entries(SLIDERS).map(slider));
form.addEventListener("input", onInput);
byId("reset-settings").addEventListener("click", () => {
  chosen.set({ system: chosen.get().system });
  showAll();
});
byId("show-settings").addEventListener("click", ({ currentTarget }) => {
  showSettings(currentTarget.ariaExpanded !== "true");
});
onPoll(({ model }) => {
  if (!model || JSON.stringify(model.sampling) === JSON.stringify(modelDefaults)) return;
  modelDefaults = model.sampling;
  showSliders();
});
showAll();
