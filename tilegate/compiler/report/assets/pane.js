// One stage's text, with its lit lines, the name of the kernel or file in view, and the picked line in full.

const MMA = /\bmma[._]|[._]mfma|fmadd|dpbf16|fmla|\.fma\b/;
const LONGEST_COLOURED = 20000;

class Pane {
  /** `onPick(line, how)` and `onSearch(text)` are to change the state, which then calls `light` and `seek`. */
  constructor(pane, onPick, onSearch) {
    Object.assign(this, { pane, onPick, lit: [], litSet: new Set(), picked: -1, current: -1, isRevealed: true });
    this.rows = new Rows(pane, (line) => onPick(line, go));
    this.scroller = h(".scroller", { onscroll: () => this.draw(), tabindex: 0, "aria-label": pane.name }, this.rows.element);
    this.search = new Search(pane, { onType: onSearch, onStep: (line) => onPick(line, adjust), onLeave: () => this.scroller.focus() });
    this.sections = h("select.sections", { "aria-label": "Kernel or file" }, pane.sections.map(([name]) => h("option", name)));
    this.sections.onchange = () => (this.scroller.scrollTop = pane.sections[this.sections.selectedIndex][1] * ROW_HEIGHT);
    [this.map, this.status, this.whole] = [h("canvas.map", { width: 1, height: 300 }), h("small.status"), h(".whole", { hidden: "" })];
    const stepper = (by, sign, title) => h("button.link", { onclick: () => this.jump(by), title }, sign);
    this.element = h("section.pane", { "data-name": pane.name },
      h("header", h("h2", pane.name), this.sections, this.search.status, this.search.field),
      h(".viewport", this.scroller, this.map),
      this.whole,
      h("footer", this.status, stepper(-1, "↑", "Previous lit lines (p)"), stepper(1, "↓", "Next lit lines (n)")));
    document.addEventListener("copy", (event) => copyFrom(this.rows, event));
    new ResizeObserver(() => this.settle()).observe(this.scroller);
  }

  get pageRows() {
    return Math.floor(this.scroller.clientHeight / ROW_HEIGHT);
  }

  get topLine() {
    return Math.round(this.scroller.scrollTop / ROW_HEIGHT);
  }

  /** The current line while it is in view, or else the top one. */
  get lineInView() {
    return this.current >= this.topLine && this.current <= this.topLine + this.pageRows ? this.current : this.topLine;
  }

  light(lines, picked) {
    Object.assign(this, { lit: [...lines].sort((a, b) => a - b), litSet: lines, picked });
    const total = plural(this.pane.lines.length, "line");
    this.status.textContent = lines.size ? `${count(lines.size)} of ${total} lit` : total;
    const pen = this.map.getContext("2d");
    pen.reset();
    pen.fillStyle = "#f0a020";
    for (const y of new Set(this.lit.map((line) => Math.floor((300 * line) / this.pane.lines.length)))) pen.fillRect(0, y, 1, 2);
    const text = this.pane.lines[picked] ?? "";
    refill(this.whole, text.length > LONGEST_COLOURED ? text : highlighted(text.trim()));
    this.whole.dataset.number = this.pane.numbers?.[picked] ?? picked + 1;
    this.whole.hidden = !this.isCut(picked);
    // An MMA becomes much addressing and a few instructions, and those are what to look at first.
    this.reveal(picked >= 0 ? picked : (this.lit.find((line) => MMA.test(this.pane.lines[line])) ?? this.lit[0]));
  }

  isCut(line) {
    const { clientWidth, scrollWidth } = this.scroller;
    return MARGIN_COLUMNS + this.pane.lines[line]?.length > (this.rows.columns * clientWidth) / scrollWidth;
  }

  seek(text) {
    if (text === this.search.text) return;
    const line = this.search.seek(text, this.lineInView);
    this.rows.mark(this.search.pattern);
    this.reveal(line);
    this.rows.drawn.get(line)?.querySelector("mark")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  /** To the next lit line that is out of view. */
  jump(by) {
    const isBeyond = (line) => by * (line - this.lineInView) > this.pageRows / 2;
    this.reveal(by > 0 ? (this.lit.find(isBeyond) ?? this.lit[0]) : (this.lit.findLast(isBeyond) ?? this.lit.at(-1)));
  }

  /** Picks the line that lies `by` further, or at first the one in view. */
  move(by) {
    const from = this.lineInView;
    this.onPick(clamp(from === this.picked || Math.abs(by) > 1 ? from + by : from, 0, this.pane.lines.length - 1), adjust);
  }

  reveal(line = -1) {
    Object.assign(this, { current: line, isRevealed: line < 0 });
    this.settle();
  }

  /** A hidden pane has no size, and so scrolls to its current line only once it is shown. */
  settle() {
    const { scrollTop, clientHeight } = this.scroller;
    if (!clientHeight) return void (this.isRevealed = this.current < 0);
    const top = this.current * ROW_HEIGHT;
    const margin = this.current === this.picked ? ROW_HEIGHT : clientHeight / 2;
    if (!this.isRevealed && (top < scrollTop || top > scrollTop + clientHeight - margin)) this.scroller.scrollTop = top - clientHeight / 3;
    this.isRevealed = true;
    this.draw();
  }

  draw() {
    const classOf = (line) => (line === this.picked ? "row lit picked" : this.litSet.has(line) ? "row lit" : "row");
    this.rows.draw(this.scroller.scrollTop, this.scroller.clientHeight, classOf);
    const line = this.lineInView;
    this.sections.selectedIndex = this.pane.sections.findIndex(([, , stop]) => line < stop);
  }
}
