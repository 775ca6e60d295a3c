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

  // Change only what differs, so that focus, scrolling, typing and open tracebacks stay.
  function patch(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
      return;
    }
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    const children = [...fresh.childNodes];
    children.forEach((child, index) => {
      const mine = old.childNodes[index];
      if (!mine) old.append(child);
      else if (mine.nodeName === child.nodeName && mine.id === child.id) patch(mine, child);
      else mine.replaceWith(child);
    });
    while (old.childNodes.length > children.length) old.lastChild.remove();
  }

  let paused = false;
  let leaving = false;

  // Nothing moves under someone who is choosing, confirming, copying or about to press a button.
  const busy = () =>
    paused ||
    leaving ||
    one("main input:checked, dialog[open]") !== null ||
    !getSelection().isCollapsed ||
    (matchMedia("(hover: hover)").matches && one("main :is(button, [type=checkbox]):hover"));

  function showPulse() {
    const stale = !one("#trouble").hidden;
    const pulse = one("#pulse");
    pulse.textContent = busy() ? "Held" : stale ? "Stale" : "Live";
    pulse.dataset.state = pulse.textContent.toLowerCase();
  }

  async function load() {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok || !one("main[class^=page-]", page)) {
      return one("#problem", page)?.textContent ?? "The server refused the request; try reloading";
    }
    if (!busy()) {
      patch(one("main"), one("main", page));
      document.title = page.title;
    }
    return null;
  }

  async function refresh() {
    const began = performance.now();
    if (!document.hidden && !busy()) {
      const problem = await load().catch(() => "The dashboard's server can't be reached");
      one("#trouble").hidden = problem === null || one("#problem") !== null;
      one("#trouble").textContent = `This page is out of date. ${problem}.`;
    }
    showPulse();
    // A slow page is asked for less often, so that an open tab never weighs on the store.
    setTimeout(refresh, Math.min(Math.max(REFRESH, 5 * (performance.now() - began)), 15000));
  }

  function confirmFirst(event) {
    const form = event.target;
    const button = event.submitter;
    if (form.method !== "post") return;
    const dialog = one("#confirm");
    if (button?.dataset.confirm && dialog.returnValue !== "yes") {
      event.preventDefault();
      one("#question").textContent = button.dataset.confirm;
      one("#agree").textContent = button.textContent;
      one("#agree").className = button.matches(".danger") ? "button primary bad" : "button primary";
      dialog.onclose = () => {
        if (dialog.returnValue === "yes") form.requestSubmit(button);
        dialog.returnValue = "";
      };
      dialog.showModal();
    } else {
      leaving = true;
      button?.setAttribute("aria-busy", "true");
    }
  }

  function choose({ target }) {
    if (target.form?.matches("[data-auto]")) target.form.submit();
    if (target.type !== "checkbox") return;
    const boxes = all("input[form=chosen]");
    if (target.id === "all") for (const box of boxes) box.checked = target.checked;
    const count = boxes.filter((box) => box.checked).length;
    one("#all").checked = count === boxes.length;
    one("#all").indeterminate = count > 0 && count < boxes.length;
    showPulse();
  }

  function showReading({ target }) {
    one("#reading")?.remove();
    if (!target.dataset?.reading) return;
    const tip = document.body.appendChild(document.createElement("div"));
    const time = new Date(target.dataset.at).toLocaleTimeString([], { timeStyle: "short" });
    const column = target.getBoundingClientRect();
    tip.id = "reading";
    tip.textContent = `${time} · ${target.dataset.reading}`;
    const left = Math.min(column.x - tip.offsetWidth / 2, root.clientWidth - tip.offsetWidth - 8);
    tip.style.left = `${Math.max(8, left)}px`;
    tip.style.top = `${scrollY + column.y - tip.offsetHeight - 4}px`;
  }

  addEventListener("DOMContentLoaded", () => {
    addEventListener("submit", confirmFirst);
    addEventListener("change", choose);
    addEventListener("pointerover", showReading);
    addEventListener("pageshow", () => {
      leaving = false;
      one("[aria-busy]")?.removeAttribute("aria-busy");
    });
    one("#theme").hidden = false;
    one("#theme").onclick = switchTheme;
    for (const current of all("aside [aria-current]")) {
      current.parentNode.scrollLeft = current.offsetLeft - 48;
    }
    if (!document.body.dataset.here) return;
    // An action's report is shown once, not again on a reload or from a shared link.
    if (one("#report")) history.replaceState(null, "", document.body.dataset.here);
    one("#pulse").hidden = false;
    one("#pulse").onclick = () => {
      paused = !paused;
      showPulse();
    };
    showPulse();
    setTimeout(refresh, REFRESH);
  });
})();
