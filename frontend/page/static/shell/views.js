// Shows the view that the URL's fragment names.

import { byId } from "../dom.js";

export const currentView = () => (location.hash === "#dashboard" ? "dashboard" : "chat");

function show() {
  for (const link of document.querySelectorAll("nav a")) {
    const view = link.hash.slice(1);
    byId(`${view}-view`).hidden = view !== currentView();
    link.ariaCurrent = view === currentView() ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · Stoker`;
  }
}

addEventListener("hashchange", show);
show();
