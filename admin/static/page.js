// The server renders the page. This script fetches it again and patches in what changed, so that
// focus, scroll positions and selected text outlast a refresh, and it shows how old the page is.
"use strict";

const REFRESH_MS = 2000;
const HIDDEN_REFRESH_MS = 10000; // A tab in the background still has a title to keep true.
const PATIENCE_MS = 8000;
const STALE_SECONDS = 20;

const byId = (id) => document.getElementById(id);
const dataTime = (page) => Date.now() - 1000 * page.querySelector("main").dataset.age;

let title = document.title;
let takenAt = dataTime(document);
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
    patchChildren(old, fresh);
  }
}

// A child with an id is patched from its namesake, so a section that appears above the search box
// does not turn that box into something else.
function patchChildren(old, fresh) {
  const named = new Map([...old.children].filter((child) => child.id).map((child) => [child.id, child]));
  let cursor = old.firstChild;
  const removeUntil = (stop) => {
    while (cursor !== stop) {
      const gone = cursor;
      cursor = gone.nextSibling;
      named.delete(gone.id);
      gone.remove();
    }
  };
  for (const child of [...fresh.childNodes]) {
    const twin = child.id ? named.get(child.id) : cursor?.id ? null : cursor;
    if (twin) {
      removeUntil(twin);
      named.delete(twin.id);
      cursor = twin.nextSibling;
      patch(twin, child);
    } else {
      old.insertBefore(child, cursor);
    }
  }
  removeUntil(null);
}

function duration(seconds) {
  if (seconds < 120) return `${seconds} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}

function showAge() {
  const seconds = Math.max(0, Math.round((Date.now() - takenAt) / 1000));
  const lost = !byId("lost").hidden;
  const stale = seconds >= STALE_SECONDS || "past" in byId("main").dataset;
  const why = paused ? "Paused" : lost ? "No answer" : stale ? "Stale" : "";
  const age = `${why || "Live"}, ${duration(seconds)} old`;
  byId("age").textContent = age;
  document.body.classList.toggle("stale", why !== "");
  // The tab has room for a few words, and an old verdict must not be among them.
  document.title = why ? title.replace(/^[^·]*/, `${age} `) : title;
}

async function fetchPage() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return { page, ok: response.ok && page.querySelector("main") !== null };
  } catch {
    return { ok: false };
  }
}

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  const { page, ok } = await fetchPage();
  if (request !== latestRequest) return;
  const reason = page?.getElementById("reason");
  // A page that has never had data has nothing to keep, and shows the latest reason in its place.
  const usable = ok || Boolean(reason && byId("notice"));
  byId("lost").hidden = usable;
  byId("lost-reason").textContent = reason?.textContent ?? "";
  if (usable) {
    [title, takenAt] = [page.title, dataTime(page)];
    for (const part of document.querySelectorAll("[data-live]")) patch(part, page.getElementById(part.id));
  }
  showAge();
  if (!paused) timer = setTimeout(refresh, document.hidden ? HIDDEN_REFRESH_MS : REFRESH_MS);
}

// Changes apply to the address as it is now. A link's own was written before the latest keystroke.
function change(settings) {
  const url = new URL(location.href);
  for (const [name, value] of settings) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  history.replaceState(null, "", url);
  refresh();
}

document.addEventListener("input", ({ target }) => {
  change([[target.name, target.value], [target.name.replace(/find$/, "page"), ""]]);
});
document.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href][data-set]");
  if (link && !event.ctrlKey && !event.metaKey && !event.shiftKey) {
    event.preventDefault();
    change(new URLSearchParams(link.dataset.set));
  }
});
document.addEventListener("keydown", (event) => {
  const search = document.querySelector("#nodes [type=search]") ?? document.querySelector("[type=search]");
  if (event.key === "/" && search && !event.target.matches("input")) {
    event.preventDefault();
    search.select();
    search.focus();
  }
});
document.addEventListener("visibilitychange", () => {
  showAge();
  if (!paused && !document.hidden) refresh();
});
byId("pause").addEventListener("click", ({ target }) => {
  paused = !paused;
  target.textContent = paused ? "Resume" : "Pause";
  clearTimeout(timer);
  latestRequest++;
  showAge();
  if (!paused) refresh();
});

byId("pause").hidden = byId("age").hidden = false;
showAge();
setInterval(showAge, 1000);
timer = setTimeout(refresh, byId("notice") ? REFRESH_MS / 4 : REFRESH_MS);
