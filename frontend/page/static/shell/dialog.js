// A modal form, which stays open until its work has succeeded.

import { expectFailure } from "../api.js";

export class FormDialog {
  #dialog;
  #error;

  /** `work` gets the form's values by name. */
  constructor(dialog, busyLabel, work) {
    this.#dialog = dialog;
    this.#error = dialog.querySelector(".error");
    const form = dialog.querySelector("form");
    const submit = form.querySelector("[type=submit]");
    const label = submit.textContent;
    form.querySelector("[type=button]").addEventListener("click", () => dialog.close(""));
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      if (submit.ariaDisabled) return; // a button that is really disabled would lose the focus
      [submit.ariaDisabled, submit.textContent, this.#error.textContent] = [true, busyLabel, ""];
      try {
        await work(Object.fromEntries(new FormData(form)));
        form.reset();
        dialog.close("done");
      } catch (error) {
        this.#error.textContent = expectFailure(error).message;
        if (!dialog.open) dialog.showModal(); // the user did not wait
      } finally {
        [submit.ariaDisabled, submit.textContent] = [null, label];
      }
    });
  }

  /** Resolves when the dialog closes, to whether the work was done. */
  open() {
    if (!this.#dialog.open) {
      this.#dialog.returnValue = this.#error.textContent = "";
      this.#dialog.showModal();
    }
    return new Promise((resolve) => {
      const onClose = () => resolve(this.#dialog.returnValue === "done");
      this.#dialog.addEventListener("close", onClose, { once: true });
    });
  }
}
