// The pages work without this file. It adds live updates, confirmations, selection and the theme.
(() => {
  "use strict";
  const REFRESH = 2000;
  const THEME = "asyncqueue-theme";
  const root = document.documentElement;
  const one = (selector, within = document) => within.querySelector(selector);
  const all = (selector) => [...document.querySelectorAll(selector)];

  // This much runs before the first paint, so that a chosen theme doesn't flash.
  root.classList.add("scripted");
  try {
    root.dataset.theme = localStorage.getItem(THEME) ?? "";
  } catch {} // storage may be forbidden

  function switchTheme() {
    const dark = root.dataset.theme
      ? root.dataset.theme === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = dark ? "light" : "dark";
    localStorage.setItem(THEME, root.dataset.theme);
  }

  // A form's `id` property is its field of that name, so these are read as attributes.
  const keyOf = (node) =>
    `${node.nodeName} ${node.getAttribute?.("id") ?? node.getAttribute?.("data-key") ?? ""}`;

  // Change only what differs, so that focus, scrolling, typing and open tracebacks stay.
  function patch(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
      return;
    }
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || name === "tabindex" || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    patchChildren(old, fresh);
  }

  // Each node is paired with the old one that has its key, wherever in the list that has gone.
  function patchChildren(old, fresh) {
    const unused = new Map([...old.childNodes].map((node) => [keyOf(node), []]));
    for (const node of old.childNodes) unused.get(keyOf(node)).push(node);
    const wanted = [...fresh.childNodes].map((child) => {
      const mine = unused.get(keyOf(child))?.shift();
      if (mine) patch(mine, child);
      return mine ?? child;
    });
    for (const node of [...unused.values()].flat()) node.remove();
    let next = old.firstChild;
    for (const node of wanted) {
      if (node === next) next = next.nextSibling;
      else old.insertBefore(node, next);
    }
  }

  // Moving an element takes its focus away. If it has gone, the nearest thing around it gets that.
  function keepingFocus(change) {
    const around = [];
    for (let node = document.activeElement; node?.closest("main"); node = node.parentElement) {
      around.push(node);
    }
    change();
    const nearest = around.find((node) => node.isConnected);
    if (!nearest || nearest === document.activeElement) return;
    if (nearest.tabIndex < 0) nearest.tabIndex = -1;
    nearest.focus({ preventScroll: true });
  }

  let paused = false;
  let leaving = false;
  // A pointer that rests where it pressed the previous page's button isn't about to press another.
  let pointerMoved = false;

  // Nothing moves under someone who is choosing, confirming, copying or about to press a button.
  const busy = () =>
    paused ||
    leaving ||
    one("main input:checked, dialog[open]") !== null ||
    !getSelection().isCollapsed ||
    (pointerMoved && one("main :is(button, [type=checkbox]):hover") !== null);

  function showUpdates() {
    const stale = !one("#trouble").hidden;
    const button = one("#updates");
    button.textContent = busy() ? "Frozen" : stale ? "Stale" : "Live";
    button.dataset.state = button.textContent.toLowerCase();
  }

  async function fetchPage(url, options) {
    const response = await fetch(url, options).catch(() => {
      throw new Error("The dashboard's server can't be reached");
    });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.ok && one("main[class^=page-]", page)) return page;
    throw new Error(
      one("#problem", page)?.textContent ?? "The server refused the request; try reloading",
    );
  }

  async function load() {
    const page = await fetchPage(location.href, { signal: AbortSignal.timeout(30000) });
    if (!busy()) {
      keepingFocus(() => patch(one("main"), one("main", page)));
      document.title = page.title;
    }
  }

  async function refresh() {
    const began = performance.now();
    if (!document.hidden && !busy()) {
      const problem = await load().then(() => null, (error) => error.message);
      one("#trouble").hidden = problem === null || one("#problem") !== null;
      one("#trouble").textContent = `This page is out of date. ${problem}.`;
    }
    showUpdates();
    // A slow page is asked for less often, so that an open tab never weighs on the store.
    setTimeout(refresh, Math.min(Math.max(REFRESH, 5 * (performance.now() - began)), 15000));
  }

  const ticked = () => all("input[form=chosen]:checked");

  function submit(event) {
    const form = event.target;
    const button = event.submitter;
    if (button?.name === "confirm") {
      event.preventDefault();
      askServer(form, button);
    } else if (button?.dataset.confirm && one("#confirm").returnValue !== "yes") {
      event.preventDefault();
      ask(form, button);
    } else if (form.method === "post" && button?.formMethod !== "dialog") {
      leaving = true;
      button?.setAttribute("aria-busy", "true");
    }
  }

  function ask(form, button) {
    const dialog = one("#confirm");
    const count = ticked().length;
    const jobs = `${count} selected job${count === 1 ? "" : "s"}`;
    const question = button.dataset.confirm;
    one("#question").textContent = form.matches("#chosen") ? question.replace("selected jobs", jobs) : question;
    one("#agree").textContent = button.textContent;
    one("#agree").className = button.matches(".danger") ? "button primary bad" : "button primary";
    dialog.onclose = () => {
      if (dialog.returnValue === "yes") form.requestSubmit(button);
      dialog.returnValue = "";
    };
    dialog.showModal();
  }

  // The server words this question from what it reads now, and its form acts on that alone.
  async function askServer(form, button) {
    const url = `${form.getAttribute("action")}?${new URLSearchParams(new FormData(form, button))}`;
    leaving = true;
    button.setAttribute("aria-busy", "true");
    try {
      const question = one("#confirmation", await fetchPage(url));
      one("#counted").close(); // one question may lead to another, which must take the focus
      one("#counted").replaceChildren(question);
      one("#counted").showModal();
    } catch {
      location.assign(url); // the page itself says what is wrong
    } finally {
      leaving = false;
      button.removeAttribute("aria-busy");
    }
  }

  function choose({ target }) {
    if (target.form?.matches("[data-auto]")) target.form.submit();
    if (target.type !== "checkbox") return;
    const boxes = all("input[form=chosen]");
    if (target.id === "all") for (const box of boxes) box.checked = target.checked;
    const count = ticked().length;
    one("#all").checked = count === boxes.length;
    one("#all").indeterminate = count > 0 && count < boxes.length;
    showUpdates();
  }

  // After Back, a browser may restore ticks by position, in a list that has other jobs by now.
  function startAfresh() {
    leaving = false;
    pointerMoved = false;
    for (const box of all("[type=checkbox]")) box.checked = box.indeterminate = false;
    for (const button of all("[aria-busy]")) button.removeAttribute("aria-busy");
    for (const dialog of all("dialog[open]")) dialog.close("");
  }

  function showReading({ target }) {
    one("#reading")?.remove();
    if (!target.dataset?.reading) return;
    const tip = document.body.appendChild(document.createElement("div"));
    const column = target.getBoundingClientRect();
    tip.id = "reading";
    tip.textContent = target.dataset.reading;
    const left = Math.min(column.x - tip.offsetWidth / 2, root.clientWidth - tip.offsetWidth - 8);
    tip.style.left = `${Math.max(8, left)}px`;
    tip.style.top = `${scrollY + column.y - tip.offsetHeight - 4}px`;
  }

  addEventListener("DOMContentLoaded", () => {
    addEventListener("submit", submit);
    addEventListener("change", choose);
    addEventListener("pointerover", showReading);
    addEventListener("pointermove", ({ pointerType }) => (pointerMoved = pointerType === "mouse"));
    addEventListener("pageshow", startAfresh);
    one("#theme").hidden = false;
    one("#theme").onclick = switchTheme;
    for (const current of all("aside [aria-current]")) {
      current.parentNode.scrollLeft = current.offsetLeft - 48;
    }
    if (!document.body.dataset.here) return;
    // An action's report is shown once, not again on a reload or from a shared link.
    if (one("#report, #refusal")) history.replaceState(null, "", document.body.dataset.here);
    one("#updates").hidden = false;
    one("#updates").onclick = () => {
      paused = !paused;
      showUpdates();
    };
    showUpdates();
    setTimeout(refresh, REFRESH);
  });
})();
