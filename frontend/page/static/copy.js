// A button that copies a text.

import { element, icon, iconButton } from "./dom.js";

const CONFIRM_MS = 1500;

/** Over plain HTTP, only a page from localhost gets `navigator.clipboard`. */
function copyBySelection(text, button) {
  const field = element("textarea", { class: "unseen", readonly: "" }, text);
  button.after(field);
  field.select();
  document.execCommand("copy");
  field.remove();
  button.focus();
}

export function copyButton(label, getText) {
  const button = iconButton("copy", label, async () => {
    if (navigator.clipboard) await navigator.clipboard.writeText(getText());
    else copyBySelection(getText(), button);
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), CONFIRM_MS);
  });
  return button;
}
