"use strict";

// Builds elements, writes quantities, and reads and writes the page's address.

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter(Boolean);

// Clients and models write the names and texts. Every string goes in as a text node, never as markup.
function make(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  element.append(...present(children));
  return element;
}

const note = (...children) => make("p.dim", children);
const card = (title, ...children) => make("section.card", make("h2", title), children);
const chip = (text, colour = "plain") => make(`span.chip.${colour}`, text);
const dotted = (parts) => present(parts).join(" · ");

function segment(classes, from, to) {
  const element = make(`i.${classes}`);
  element.style.left = `min(${100 * from}%, 100% - 3px)`;
  element.style.width = `${100 * Math.max(0, to - from)}%`;
  return element;
}

// On a phone each row becomes a block, in which a cell is labelled with its heading.
function table(headings, rows, total = []) {
  const line = (cells) => make("tr", cells.map((content, column) => {
    const cell = make(column ? "td" : "th", content);
    cell.dataset.heading = headings[column];
    return cell;
  }));
  const head = make("thead", make("tr", headings.map((heading) => make("th", heading))));
  return make("table", head, make("tbody", rows.map(line)), total.length > 0 && make("tfoot", line(total)));
}

const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const signed = (format) => (amount) => (amount < 0 ? "−" : "") + format(Math.abs(amount));
const dollars = signed((amount) => {
  const digits = amount >= 1 ? 2 : 4;
  return "$" + amount.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
});
const duration = signed((seconds) => {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
});
const change = (amount, format) => amount && make(amount < 0 ? "span.bad" : "span.good", (amount > 0 ? "+" : "") + format(amount));

function moment(seconds) {
  const date = new Date(seconds * 1000);
  const time = date.toLocaleTimeString("en-GB");
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en", { month: "short", day: "numeric" })}, ${time}`;
}

// An address is #VIEW?PARAMETERS.
function here() {
  const [view, ...query] = location.hash.slice(1).split("?");
  return { view: view || "overview", parameters: { days: "7", ...Object.fromEntries(new URLSearchParams(query.join("?"))) } };
}

function addressOf(view, parameters = {}) {
  const given = Object.entries({ days: here().parameters.days, ...parameters }).filter(([, value]) => value);
  return `#${view}?${new URLSearchParams(given)}`;
}

const hereWith = (changes) => addressOf(here().view, { ...here().parameters, ...changes });

function link(address, ...children) {
  const element = make("a", children);
  element.href = address;
  return element;
}

const stillReading = ({ is_partial }) => is_partial && make("p.tool", "These are only the latest. Older requests are being read, and will show in a few seconds.");

function pager({ page, pages }) {
  return pages > 1 && make(
    "nav.pager",
    page > 1 && link(hereWith({ page: page - 1 }), "Previous"),
    make("span.dim", `Page ${count(page)} of ${count(pages)}`),
    page < pages && link(hereWith({ page: page + 1 }), "Next"),
  );
}
