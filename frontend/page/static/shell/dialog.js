// A modal form, which stays open until its work has succeeded.

import { expectFailure } from "../api.js";

/**
 * `work` gets the form's values by name. Returns a function that opens the dialog, and resolves
 * when it closes, to whether the work was done.
 */
export function formDialog(dialog, busyLabel, work) {
  const problem = dialog.querySelector(".error");
  const form = dialog.querySelector("form");
  const submit = form.querySelector("[type=submit]");
  const label = submit.textContent;
  form.querySelector("[type=button]").addEventListener("click", () => dialog.close(""));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (submit.ariaDisabled) return; // a button that is really disabled would lose the focus
    [submit.ariaDisabled, submit.textContent, problem.textContent] = [true, busyLabel, ""];
    try {
      await work(Object.fromEntries(new FormData(form)));
      form.reset();
      dialog.close("done");
    } catch (error) {
      problem.textContent = expectFailure(error).message;
      if (!dialog.open) dialog.showModal(); // the user did not wait
    } finally {
      [submit.ariaDisabled, submit.textContent] = [null, label];
    }
  });
  return async () => {
    if (!dialog.open) {
      dialog.returnValue = problem.textContent = "";
      dialog.showModal();
    }
    await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
    return dialog.returnValue === "done";
  };
}
