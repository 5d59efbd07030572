
// Follows the address, fetches its view's data every few seconds, and asks for a key where one is needed.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 30_000;
const TYPING_MS = 250;
const VIEWS = new Map(Object.entries({
  overview: overviewView, requests: requestsView, request: requestView, conversations: conversationsView,
  conversation: conversationView, speculation: speculationView, caches: cachesView, disagreements: disagreementsView, models: modelsView,
}));
const TAB_OF = { request: "requests", conversation: "conversations" };

const main = document.querySelector("main");
const search = byId("search");
const signIn = byId("sign-in");

let shownText = "";
let fetching = new AbortController();
let refreshTimer = 0;
let typingTimer = 0;

function markNavigation() {
  const { view, parameters } = here();
  for (const tab of byId("tabs").children) {
    tab.href = addressOf(tab.dataset.view);
    tab.ariaCurrent = tab.dataset.view === (TAB_OF[view] ?? view) ? "page" : null;
    if (tab.ariaCurrent) document.title = `${tab.textContent} · agentspec`;
  }
  for (const period of byId("range").children) {
    period.href = hereWith({ days: period.dataset.days, page: null });
    period.ariaCurrent = period.dataset.days === parameters.days ? "true" : null;
  }
  search.hidden = view !== "requests" || !signIn.hidden;
}

function fillSearch() {
  const { q = "", show = "all", sort = "latest" } = here().parameters;
  search.elements.q.value = q;
  search.elements.show.value = show;
  search.elements.sort.value = sort;
}

function showProblem(problem, state) {
  if (byId("problem").textContent !== problem) byId("problem").textContent = problem; // or it would be read out again
  byId("problem").hidden = !problem;
  byId("state").textContent = state;
  byId("state").className = state === "Live" ? "live" : "";
}

const isSelecting = () => !getSelection().isCollapsed && main.contains(getSelection().anchorNode);

// Redraws the view without taking the keyboard's place in it, or a selection, from its user.
function draw(view, text) {
  if (text === shownText || (shownText && isSelecting())) return;
  const focused = main.contains(document.activeElement) && document.activeElement;
  main.replaceChildren(...present([VIEWS.get(view)(JSON.parse(text))]));
  shownText = text;
  if (focused && focused !== main) {
    const same = [...main.querySelectorAll("a")].find((one) => one.href === focused.href);
    (same ?? main).focus({ preventScroll: true });
  }
}

function clearView() {
  shownText = "";
  main.replaceChildren();
}

function askForKey(wasWrong) {
  sessionStorage.removeItem("key");
  clearView();
  showProblem("", "Locked");
  signIn.hidden = false;
  search.hidden = true;
  byId("wrong-key").textContent = wasWrong ? "That is not a key of this proxy. Check that it is whole, and that it is not your provider's." : "";
  signIn.elements.key.select();
}

async function refresh() {
  clearTimeout(refreshTimer);
  fetching.abort();
  const mine = (fetching = new AbortController());
  const { view, parameters } = here();
  if (!VIEWS.has(view)) {
    clearView();
    return showProblem("There is no such view. Choose one above.", "Live");
  }
  const address = `${location.origin}${location.pathname.replace(/\/+$/, "")}/data?${new URLSearchParams({ ...parameters, view })}`;
  const key = sessionStorage.getItem("key") ?? "";
  const signal = AbortSignal.any([mine.signal, AbortSignal.timeout(TIMEOUT_MS)]);
  const began = performance.now();
  try {
    const response = await fetch(address, { headers: { "x-agentspec-key": key }, signal });
    const text = await response.text();
    if (response.status === 401) return askForKey(key !== "");
    if (!signIn.hidden) main.focus({ preventScroll: true });
    signIn.hidden = true;
    markNavigation();
    if (response.ok) {
      draw(view, text);
      showProblem("", isSelecting() ? "Paused while text is selected" : "Live");
    } else {
      if (!shownText) clearView();
      showProblem(JSON.parse(text).error.message, response.status < 500 ? "Live" : "Offline");
    }
  } catch (error) {
    if (mine.signal.aborted) return;
    console.error(error);
    if (!shownText) clearView();
    showProblem(`The proxy is not answering.${shownText && " These are the last figures that it gave."}`, "Offline");
  }
  // A view that is costly to work out is asked for less often, since the proxy has agents to answer.
  const pause = Math.max(REFRESH_MS, Math.min(10 * (performance.now() - began), 5 * REFRESH_MS));
  refreshTimer = setTimeout(refresh, document.hidden ? 5 * pause : pause);
}

function openView() {
  const hadFocus = main.contains(document.activeElement);
  shownText = "";
  main.replaceChildren(note("Loading…"));
  if (hadFocus) main.focus({ preventScroll: true });
  markNavigation();
  fillSearch();
  refresh();
}

function applySearch() {
  clearTimeout(typingTimer);
  if (here().view !== "requests") return;
  history.replaceState(null, "", addressOf("requests", Object.fromEntries(new FormData(search))));
  shownText = "";
  refresh();
}

search.oninput = () => {
  clearTimeout(typingTimer);
  typingTimer = setTimeout(applySearch, TYPING_MS);
};
search.onsubmit = (event) => {
  event.preventDefault();
  applySearch();
};
signIn.onsubmit = (event) => {
  event.preventDefault();
  const key = signIn.elements.key.value.trim();
  if (!/^[ -~]+$/.test(key)) return askForKey(true); // a header cannot carry anything else
  sessionStorage.setItem("key", key);
  refresh();
};

const root = document.documentElement;
byId("theme").onclick = () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.theme = root.dataset.theme;
};
if (localStorage.theme) root.dataset.theme = localStorage.theme;
addEventListener("hashchange", openView);
openView();
