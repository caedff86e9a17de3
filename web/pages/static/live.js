// htmx fetches the page again and morphs it in, which keeps focus and scrolling.
// This adds a pause, and says so when what is shown has gone out of date.
"use strict";

const toggle = document.getElementById("live");
const stale = document.getElementById("stale");
let paused = false;
let shownAt = new Date();

// Keep what the user is typing into a filter.
Idiomorph.defaults.callbacks.beforeNodeMorphed = (node) => node.id !== "filters";

// A log is laid out from its end, so any other position means that someone has scrolled back.
const isReading = () => !getSelection().isCollapsed || document.getElementById("log")?.scrollTop < -1;

function showWhetherLive() {
  const label = paused || isReading() ? "Paused" : "Live";
  if (toggle.textContent !== label) toggle.textContent = label;
  toggle.classList.toggle("paused", label !== "Live");
}

toggle.hidden = false;
toggle.addEventListener("click", () => {
  paused = !paused;
  showWhetherLive();
});

// The second event covers a refresh that was on its way when the reading began.
for (const name of ["htmx:confirm", "htmx:beforeSwap"]) {
  document.addEventListener(name, (event) => {
    showWhetherLive();
    if (paused || isReading() || document.hidden) event.preventDefault();
  });
}

document.addEventListener("htmx:afterRequest", ({ detail }) => {
  if (detail.successful) shownAt = new Date();
  const cause = detail.xhr.status === 404 ? "This no longer exists" : "The server is not answering";
  const time = shownAt.toISOString().slice(11, 19);
  const text = detail.successful ? "" : `${cause}. What you see is from ${time} UTC.`;
  if (stale.textContent !== text) stale.textContent = text;
});
