const FRAME = { side: 14, top: 34, bottom: 10 };
const ZOOM = { least: 0.03, readable: 0.7, most: 3, step: 1.25 };
const MARGIN = 20;

/**
 * A picture to pan and zoom. The kernel lays out each level alone; opening a group here stretches
 * the level around it, which keeps the rest in place and can never make two cards overlap.
 */
class Canvas {
  constructor(onPick) {
    this.onPick = onPick;
    this.svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
    this.world = this.svg.appendChild(document.createElementNS(this.svg.namespaceURI, "g"));
    const tools = block(
      "tools",
      button("+", "Zoom in", () => this.zoom(ZOOM.step)),
      button("−", "Zoom out", () => this.zoom(1 / ZOOM.step)),
      button("Fit", "Fit the whole graph", () => this.fit(ZOOM.least)),
      button("Collapse", "Close every group", () => this.closeAll()),
    );
    this.element = block("canvas", this.svg, tools);
    this.element.tabIndex = 0;
    this.view = { x: 0, y: 0, scale: 1 };
    this.listen();
    // A notebook attaches the widget after it is made, and may resize it at any time.
    this.observer = new ResizeObserver(() => this.index && !this.hasMoved && this.home());
    this.observer.observe(this.element);
  }

  load(index, ask) {
    Object.assign(this, { index, ask, hasMoved: false, lit: [] });
    this.scenes = new Map([[0, index.root]]);
    this.open = new Set();
    this.draw();
    this.home();
  }

  listen() {
    let drag = null;
    this.svg.onpointerdown = (event) => {
      if (event.button !== 0) return;
      const id = event.target.closest("[data-id]")?.dataset.id;
      drag = { x: event.clientX, y: event.clientY, id: Number(id ?? 0), hasMoved: false };
      this.svg.setPointerCapture(event.pointerId);
    };
    this.svg.onpointermove = (event) => {
      if (!drag) return;
      const [dx, dy] = [event.clientX - drag.x, event.clientY - drag.y];
      if (!drag.hasMoved && Math.hypot(dx, dy) < 4) return;
      drag = { x: event.clientX, y: event.clientY, hasMoved: true };
      this.pan(dx, dy);
    };
    this.svg.onpointerup = () => {
      if (drag && !drag.hasMoved) this.click(drag.id);
      drag = null;
    };
    this.svg.onpointercancel = () => (drag = null);
    const wheel = (event) => {
      const zooms = event.ctrlKey || event.metaKey;
      const isWholePage = this.element.closest("body > .moco");
      if (!zooms && !isWholePage && !this.element.matches(":focus-within")) return;
      event.preventDefault();
      const { left, top } = this.svg.getBoundingClientRect();
      const factor = Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 120);
      if (zooms) this.zoom(factor, event.clientX - left, event.clientY - top);
      else this.pan(-event.deltaX, -event.deltaY);
    };
    this.svg.addEventListener("wheel", wheel, { passive: false });
    this.element.onkeydown = (event) => {
      const moves = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] };
      if (!moves[event.key]) return;
      event.preventDefault();
      this.pan(...moves[event.key]);
    };
  }

  async click(id) {
    const isGroup = id && this.index.items[id].name === undefined;
    if (!isGroup) this.onPick(id);
    const before = this.places.get(id);
    if (!before?.opens) return;
    if (!this.open.delete(id)) await this.unfold([id]);
    this.draw();
    const after = this.places.get(id);
    if (after) this.pan((before.x - after.x) * this.view.scale, (before.y - after.y) * this.view.scale);
  }

  async unfold(ids) {
    const { scenes, open } = this;
    const fetch = async (id) => scenes.set(id, await this.ask("scene", id));
    await Promise.all(ids.filter((id) => !scenes.has(id)).map(fetch));
    for (const id of ids) open.add(id);
  }

  closeAll() {
    this.open.clear();
    this.draw();
    this.home();
  }

  /** Highlights these items, opening their groups and bringing the first into view. */
  async reveal(ids) {
    this.lit = ids;
    const groups = new Set();
    for (let id of ids) while ((id = this.index.items[id].parent)) groups.add(id);
    await this.unfold([...groups]);
    if (this.lit !== ids) return;
    const { width } = this.whole;
    this.draw();
    if (this.whole.width !== width) this.pan(((width - this.whole.width) / 2) * this.view.scale, 0);
    this.bringIntoView();
  }

  bringIntoView() {
    const place = this.places.get(this.lit[0]);
    const { clientWidth: width, clientHeight: height } = this.element;
    if (!place || !width) return;
    const { x, y, scale } = this.view;
    const [left, top] = [x + (place.x - place.width / 2) * scale, y + place.y * scale];
    const [right, bottom] = [left + place.width * scale, top + place.height * scale];
    if (left >= 0 && top >= 0 && right <= width && bottom <= height) return;
    this.pan((width - left - right) / 2, Math.max(MARGIN, (height + top - bottom) / 2) - top);
  }

  /** One level with its open groups: its size, its SVG, and the place of every card in it. */
  compose(scene) {
    const wider = new Map();
    const taller = new Map();
    const grow = (growth, at, by) => growth.set(at, Math.max(growth.get(at) ?? 0, by));
    const boxes = scene.boxes.map((box) => {
      if (!this.open.has(box.id)) return box;
      const content = this.scenes.get(box.id);
      const inner = this.compose(content);
      const width = Math.max(box.width, Math.max(inner.width, content.headingWidth) + 2 * FRAME.side);
      const height = Math.max(box.height, inner.height + FRAME.top + FRAME.bottom);
      grow(wider, box.x, width - box.width);
      grow(taller, box.y, height - box.height);
      return { ...box, width, height, inner, heading: content.heading };
    });
    const total = (growth, share) => [...growth].reduce((sum, [at, by]) => sum + by * share(at), 0);
    const newX = (x) => x + total(wider, (at) => (1 + Math.sign(x - at)) / 2);
    const newY = (y) => y + total(taller, (at) => y > at + 1);
    const places = [];
    let [edges, cards] = ["", ""];
    for (const box of boxes) {
      const [x, y] = [newX(box.x), newY(box.y)];
      edges += box.path.replace(/(-?\d+) (-?\d+)/g, (_, px, py) => `${newX(+px)} ${newY(+py)}`);
      places.push({ ...box, x, y });
      for (const place of box.inner?.places ?? []) {
        places.push({ ...place, x: place.x + x - box.inner.width / 2, y: place.y + y + FRAME.top });
      }
      cards += `<g transform="translate(${x} ${y})">${this.card(box)}</g>`;
    }
    const svg = `<path class="edge" d="${edges}"/>${cards}`;
    return { width: newX(scene.width + 1), height: newY(scene.height), svg, places };
  }

  card({ id, width, height, inner, heading, svg, arrow, label }) {
    const rectangle = (name, tall, out = 0) =>
      `<rect class="${name}" x="${-width / 2 - out}" y="${-out}" width="${width + 2 * out}"` +
      ` height="${tall + 2 * out}" rx="${7 + out}"/>`;
    const clickable = (content) => (id === null ? content : `<g data-id="${id}">${content}</g>`);
    const halo = this.lit.includes(id) ? rectangle("moco-halo", height, 4) : "";
    const body = inner
      ? rectangle("page", height) +
        clickable(rectangle("panel", 25) + heading) +
        `<g transform="translate(${-inner.width / 2} ${FRAME.top})">${inner.svg}</g>`
      : clickable(svg);
    return `${halo}${body}${arrow}<g transform="translate(0 ${height})">${label}</g>`;
  }

  draw() {
    this.whole = this.compose(this.index.root);
    this.places = new Map(this.whole.places.map((place) => [place.id, place]));
    this.world.innerHTML = this.whole.svg; // the kernel has escaped every text in it
  }

  home() {
    this.fit(ZOOM.readable);
    this.bringIntoView();
    this.hasMoved = false;
  }

  fit(least) {
    const { clientWidth: width, clientHeight: height } = this.element;
    const room = [(width - 2 * MARGIN) / this.whole.width, (height - 2 * MARGIN) / this.whole.height];
    const fitting = Math.min(1, ...room);
    const scale = fitting >= least ? fitting : Math.max(least, Math.min(room[0], least * 1.3));
    const y = Math.max(MARGIN, (height - this.whole.height * scale) / 2);
    this.view = { x: (width - this.whole.width * scale) / 2, y, scale };
    this.pan(0, 0);
  }

  zoom(factor, x = this.element.clientWidth / 2, y = this.element.clientHeight / 2) {
    const scale = Math.max(ZOOM.least, Math.min(ZOOM.most, this.view.scale * factor));
    const shrink = 1 - scale / this.view.scale;
    this.view.scale = scale;
    this.pan((x - this.view.x) * shrink, (y - this.view.y) * shrink);
  }

  pan(dx, dy) {
    this.hasMoved = true;
    this.view.x += dx;
    this.view.y += dy;
    const { x, y, scale } = this.view;
    this.world.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }
}
