"use strict";
// Displays the table of all checks. Text from a run enters the page only as text nodes.
{
  const PAGE_ROWS = 50;
  const byId = (id) => document.getElementById(id);
  const [statuses, texts, rows] = JSON.parse(byId("data").textContent);
  const [search, group, status] = ["search", "group", "status"].map(byId);
  const columns = byId("table").tHead.rows[0].cells.length;
  // The sort keeps the run's order among checks with one status.
  rows.sort((a, b) => a[1] - b[1]);
  let [matches, first] = [rows, 0];

  const element = (tag, className, ...children) => {
    const made = document.createElement(tag);
    made.className = className;
    made.append(...children);
    return made;
  };

  const draw = ([id, place, [message, expected, observed, detail]]) => {
    const label = statuses[place];
    const seen = texts[detail]
      ? element("details", "", element("summary", "", texts[message]), element("pre", "", texts[detail]))
      : texts[message];
    const cells = [element("span", `badge ${label.toLowerCase()}`, label), id, seen, texts[expected], texts[observed]];
    return element("tr", "", ...cells.slice(0, columns).map((cell) => element("td", "", cell)));
  };

  const show = () => {
    const page = matches.slice(first, first + PAGE_ROWS);
    byId("rows").replaceChildren(...page.map(draw));
    byId("shown").textContent = page.length
      ? `${first + 1} to ${first + page.length} of ${matches.length}`
      : "No check matches";
    // A disabled button would drop the keyboard's focus.
    byId("earlier").ariaDisabled = first === 0;
    byId("later").ariaDisabled = first + PAGE_ROWS >= matches.length;
  };

  const filter = () => {
    const wanted = search.value.toLowerCase();
    const holds = (text) => text.toLowerCase().includes(wanted);
    const found = texts.map(holds);
    matches = rows.filter(
      ([id, place, places]) =>
        (!status.value || place === Number(status.value)) &&
        (!group.value || `/${id}/`.startsWith(`${group.value}/`)) &&
        (holds(id) || places.some((text) => found[text])),
    );
    first = 0;
    show();
  };

  for (const control of [search, group, status]) control.addEventListener("input", filter);
  for (const [id, step] of [["earlier", -PAGE_ROWS], ["later", PAGE_ROWS]]) {
    byId(id).addEventListener("click", () => {
      if (byId(id).ariaDisabled === "true") return;
      first += step;
      show();
    });
  }
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && !event.target.matches("input, select")) {
      event.preventDefault();
      search.focus();
    }
  });
  byId("index").hidden = false;
  filter();
}
