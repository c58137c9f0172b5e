// Pages work without this, but for three things: sign-in links, live updates and streamed text.
"use strict";

const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);

// A link's code is in the fragment, which is taken out of the address before anything else.
function useLink() {
  const form = byId("by-link");
  if (!form || !location.hash) return;
  form.elements.code.value = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  if (!("ask" in form.dataset)) return form.submit();
  form.hidden = false; // Anyone can send a link, so it replaces a session only when asked to.
  byId("by-token").hidden = true;
}

// Makes `old` like `fresh`. The focus, what is typed and what is unfolded all stay.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || (name === "hidden" && "keep" in old.dataset)) continue;
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  if (old.nodeName === "FORM" || "keep" in old.dataset) return;
  const kind = (node) => `${node.nodeName} ${node.getAttribute?.("id")} ${node.getAttribute?.("action")}`;
  const spare = Map.groupBy(old.childNodes, kind);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(kind(node))?.shift(), node]);
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) patch(kept, node);
    if (kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

// Not fetch: this parses the page with no string ever passed to the DOM, which the policy forbids.
function load() {
  return new Promise((resolve) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "document", timeout: 30000 });
    request.onloadend = () => resolve(request);
    request.open("GET", location.href);
    request.send();
  });
}

let paused = false, loading = false, stale = false, timer, news, writing = 0, written = 0;
const isIdle = () => paused || document.hidden;

function say(state) {
  if (byId("live")) Object.assign(byId("live"), { textContent: state, hidden: false }).dataset.state = state;
}

async function refresh() {
  clearTimeout(timer);
  stale = true;
  if (loading || isIdle()) return;
  [loading, stale] = [true, false];
  const began = performance.now();
  const { status, response, responseURL } = await load();
  const isAway = !status || status >= 500;
  if (!isAway && (status !== 200 || responseURL !== location.href.split("#")[0])) return location.reload();
  if (!isAway && !isIdle()) {
    patch(byId("sections"), response.getElementById("sections"));
    patch(main, response.querySelector("main"));
    const { request, last } = byId("writing")?.dataset ?? {};
    if (Number(last) > writing && Number(request) !== writing) byId("text").textContent = "";
  }
  say(paused ? "Paused" : isAway ? "Reconnecting" : "Live");
  // A page that is slow to make is asked for less often.
  await new Promise((resolve) => setTimeout(resolve, isAway ? 2000 : 100 + 3 * (performance.now() - began)));
  loading = false;
  if (stale || isAway) refresh();
  else watch();
}

function write({ data }) {
  const { request, offset, text } = JSON.parse(data), shown = byId("text");
  if (!shown) return;
  if (request !== writing) [writing, written, shown.textContent] = [request, 0, ""];
  const isAtEnd = shown.scrollTop + shown.clientHeight >= shown.scrollHeight - 4;
  shown.append(offset > written ? `… ${text}` : text);
  written = offset + [...text].length;
  if (isAtEnd) shown.scrollTop = shown.scrollHeight;
}

// A browser has few connections to a host, so a hidden tab gives its own up.
function watch() {
  const { every, follow } = isIdle() ? {} : main.dataset;
  clearTimeout(timer);
  if (every) timer = setTimeout(refresh, 1000 * every);
  if (!follow || news?.readyState === EventSource.CLOSED) news = news?.close();
  if (follow && !news) {
    news = new EventSource(follow);
    news.addEventListener("change", refresh);
    news.addEventListener("text", write);
    news.onerror = () => (timer = setTimeout(refresh, 2000));
  }
}

function toggle() {
  say(paused ? "Paused" : "Live");
  if (isIdle()) watch();
  else if (main.dataset.every || main.dataset.follow) refresh();
}

document.addEventListener("visibilitychange", toggle);
document.addEventListener("click", ({ target }) => {
  if (target.id === "live") (paused = !paused), toggle();
  for (const open of document.querySelectorAll(".confirm[open], .account[open]")) open.open = open.contains(target);
});
document.addEventListener("keydown", ({ key, target, ctrlKey, metaKey }) => {
  const popup = target.closest(".confirm[open], .account[open]");
  if (key === "Escape" && popup) (popup.open = false), popup.querySelector("summary").focus();
  if (key === "Enter" && (ctrlKey || metaKey) && "sends" in target.dataset) target.form.requestSubmit();
});
addEventListener("hashchange", useLink);
useLink();
say("Live");
watch();
