// Each pass's time, and the difference that it made. The state has the pass's number in `pass`.

function passesView({ passes }) {
  const times = passes.map((pass) => pass.milliseconds);
  const duration = (milliseconds) => (milliseconds < 1 ? "<1 ms" : `${count(Math.round(milliseconds))} ms`);
  const change = (pass) => (pass.rows.length ? [h("ins", `+${count(pass.added)}`), " ", h("del", `−${count(pass.removed)}`)] : "no change");
  const entries = passes.map((pass, number) =>
    link(pass.rows.length ? "" : ".idle", { view: "Passes", pass: number + 1 },
      h("b", pass.name), h("small", change(pass)), meter(pass.milliseconds, Math.max(...times), duration(pass.milliseconds))));
  const detail = h(".page.fixed", h("p.hint", "This compile began at the last stage, and ran no pass."));
  let shown;

  function show(state) {
    const firstBusy = Math.max(passes.findIndex((pass) => pass.rows.length), 0);
    const number = passes[state.pass - 1] ? state.pass - 1 : firstBusy;
    const pass = passes[number];
    if (!pass || number === shown) return;
    chooseInList(entries, (shown = number));
    const isCut = pass.rows.filter(([mark]) => "+-".includes(mark)).length < pass.added + pass.removed;
    const cut = isCut ? " Only the start is shown here; --dump-dir writes all of it." : "";
    const rows = pass.rows.length ? differenceRows(pass.rows) : h("p.hint", "This pass found nothing to do.");
    refill(detail, card(pass.name, pass.summary + cut, h(".difference", { tabindex: 0, onkeydown: keepArrows }, rows)));
  }
  const keepArrows = (event) => event.key.startsWith("Arrow") && event.stopPropagation();
  const list = passes.map((pass, number) => [entries[number], pass.finished && h(".milestone", pass.finished)]);
  const total = h("p.hint.total", `${plural(passes.length, "pass", "es")} took ${duration(sum(times))}`);
  return { element: h(".with-list", h("nav.list", total, list), detail), keys: listKeys(entries), show };
}
