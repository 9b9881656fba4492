// Asks for the API key.

import { apiKey, read } from "../api.js";
import { byId } from "../dom.js";
import { formDialog } from "./dialog.js";

const openDialog = formDialog(byId("key-dialog"), "Checking…", async (values) => {
  const key = values.key.trim();
  try {
    await read("v1/requests?limit=1", { key }); // which answers while the model loads, too
  } catch (error) {
    if (error.status === 401) error.message = "The server does not know this key.";
    throw error;
  }
  apiKey.set(key);
});

/** Resolves to whether the user gave a valid key. */
export function askForKey() {
  byId("change-key").hidden = false;
  return openDialog();
}

byId("change-key").hidden = !apiKey.get();
byId("change-key").addEventListener("click", askForKey);
