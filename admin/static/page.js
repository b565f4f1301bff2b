// The daemon renders the page. This script only fetches it again and patches in what changed,
// so that focus, scroll positions and selected text outlast a refresh.
"use strict";

const REFRESH_MS = 2000;
const PATIENCE_MS = 5000;

const pause = document.getElementById("pause");
let paused = false;
let timer;
let latestRequest = 0;

function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName) {
    old.replaceWith(fresh);
  } else if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else if (!old.isEqualNode(fresh)) {
    for (const name of old.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
    const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
    freshes.forEach((child, index) => (olds[index] ? patch(olds[index], child) : old.append(child)));
    olds.slice(freshes.length).forEach((child) => child.remove());
  }
}

async function fetchPage() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    return response.ok ? new DOMParser().parseFromString(await response.text(), "text/html") : null;
  } catch {
    return null;
  }
}

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  const page = await fetchPage();
  if (request !== latestRequest) return;
  document.getElementById("lost").hidden = page !== null;
  document.title = page ? page.title : document.title.replace(/^[^·]*/, "No answer ");
  if (page) patch(document.querySelector("main"), page.querySelector("main"));
  if (!paused && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function go(url) {
  history.replaceState(null, "", url);
  refresh();
}

document.addEventListener("input", ({ target }) => {
  const url = new URL(location.href);
  url.searchParams.set(target.name, target.value);
  url.searchParams.delete(target.name.replace(/find$/, "page"));
  go(url);
});
document.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("click", (event) => {
  const link = event.target.closest("main a[href]");
  if (link && !event.ctrlKey && !event.metaKey && !event.shiftKey) {
    event.preventDefault();
    go(link.href);
  }
});
document.addEventListener("visibilitychange", () => {
  if (!paused && !document.hidden) refresh();
});

pause.hidden = false;
pause.addEventListener("click", () => {
  paused = !paused;
  pause.textContent = paused ? "Paused: resume" : "Pause";
  refresh();
});
timer = setTimeout(refresh, REFRESH_MS);
