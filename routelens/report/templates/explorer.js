const SVG = "http://www.w3.org/2000/svg", SIDE = 320, UNKNOWN = 65535, UNDECIDED = 16384;
const WORDS = {
  capsules: {child: "child", children: "children", parent: "parent"},
  experts: {child: "token", children: "tokens", parent: "expert"},
  slots: {child: "token", children: "tokens", parent: "slot"},
};
const USUAL_FOR = {text: "the same token", parts: "the same kind of part", points: "about the same place"};

// Every name and token enters the page through this function, as a text node or an attribute's value.
function make(tag, attributes = {}, ...content) {
  const element = tag.startsWith("svg:") ? document.createElementNS(SVG, tag.slice(4)) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...content);
  return element;
}

// Beyond the palette, hues are a golden angle apart.
function colourOf(parent) {
  if (parent < SETTINGS.colours.length) return SETTINGS.colours[parent];
  const hue = parent * 137.5 % 360 / 30, light = [0.35, 0.5, 0.65][parent % 3], reach = 0.75 * Math.min(light, 1 - light);
  const channel = start => light - reach * Math.max(-1, Math.min((start + hue) % 12 - 3, 9 - (start + hue) % 12, 1));
  return "#" + [0, 8, 4].map(start => Math.round(255 * channel(start)).toString(16).padStart(2, "0")).join("");
}

const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const capital = text => text[0].toUpperCase() + text.slice(1);

// The outline of each child in a picture of SIDE by `height`: a disc, or a slice of one where several share a place.
function outlines(view, height) {
  const columns = Math.ceil(Math.sqrt(view.numbers.length)), discs = new Map();
  const places = view.places ?? view.numbers.map((_, n) => [Math.floor(n / columns), n % columns].map(x => (x + 0.5) / columns));
  places.forEach((place, n) => discs.set(`${place}`, [...discs.get(`${place}`) ?? [], n]));
  const spacing = (axis, length) => {
    const values = [...new Set(places.map(place => place[axis]))];
    return values.length > 1 ? length * (Math.max(...values) - Math.min(...values)) / (values.length - 1) : SIDE / 4;
  };
  const radius = ["grid", "list"].includes(view.layout) ? 0.43 * Math.min(spacing(0, height), spacing(1, SIDE)) : SIDE / 36;
  const shapes = [];
  for (const children of discs.values()) {
    const y = places[children[0]][0] * height, x = places[children[0]][1] * SIDE;
    const rim = turn => `${(x + radius * Math.sin(2 * Math.PI * turn)).toFixed(1)} ${(y - radius * Math.cos(2 * Math.PI * turn)).toFixed(1)}`;
    const arc = turn => `A${radius.toFixed(1)} ${radius.toFixed(1)} 0 0 1 ${rim(turn)}`;
    children.forEach((child, n) => {
      const [from, middle, to] = [n, n + 0.5, n + 1].map(each => each / children.length);
      const start = children.length > 1 ? `M${x.toFixed(1)} ${y.toFixed(1)}L` : "M";
      shapes[child] = {x, y, radius, first: n === 0, path: `${start}${rim(from)}${arc(middle)}${arc(to)}Z`};
    });
  }
  return shapes;
}

class Explorer {
  constructor(root) {
    this.root = root;
    this.data = JSON.parse(this.part("script").textContent);
    const {examples, layers, counts, own} = this.data;
    const [example, layer, count] = this.controls = ["example", "layer", "count"].map(name => this.part(`[name=${name}]`));
    example.append(...examples.map(each => make("option", {}, each.title + (each.label && `: ${each.label}`))));
    layer.append(...layers.map(each => make("option", {}, each.name)));
    count.max = counts.length - 1;
    count.value = counts.includes(own) ? counts.indexOf(own) : count.max;
    count.closest("label").style.display = counts.length > 1 ? "" : "none";
    for (const each of [example, count]) each.addEventListener("input", () => this.show());
    layer.addEventListener("input", () => { this.only = this.chosen = undefined; this.show(); });
    this.part("[name=svg]").addEventListener("click", () => this.save("svg", this.asFigure(), "image/svg+xml"));
    this.part("[name=csv]").addEventListener("click", () => this.save("csv", this.asTable(), "text/csv"));
    this.show();
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  async show() {
    const [example, layer, count] = this.controls, turn = this.turn = {};
    const view = this.data.examples[example.selectedIndex].layers[layer.selectedIndex];
    this.root.ariaBusy = "true";
    if (view) view.unpacked ??= new Uint16Array(await unpack(view.links));
    if (turn !== this.turn) return;  // a later choice overtook this one
    Object.assign(this, {view, example: this.data.examples[example.selectedIndex], layer: this.data.layers[layer.selectedIndex]});
    this.words = WORDS[this.layer.kind];
    this.step = Number(count.value);
    this.count = this.data.counts[this.step];
    this.part("output").value = count.ariaValueText = `${this.count}${this.count === this.data.own ? " (its own)" : ""}`;
    if (view) {
      [this.own, this.usual] = [0, 1].map(side => view.numbers.map((_, child) => this.linksOf(side, child)));
      this.draw();
      this.drawKey();
    } else {
      for (const name of [".panels", ".readout", ".scale", ".key"]) this.part(name).replaceChildren();
      this.part(".finding").textContent = "This layer did not run on this example.";
    }
    this.root.ariaBusy = "false";
  }

  // A child's strongest links, as {parent, link, isPreferred}. Null where no other example says what is usual.
  linksOf(side, child) {
    const {unpacked, numbers, kept} = this.view, half = unpacked.length / 2;
    const start = ((side * this.data.counts.length + this.step) * numbers.length + child) * kept;
    if (unpacked[half + start] === UNKNOWN) return null;
    const links = Array.from({length: kept}, (_, n) => {
      const value = unpacked[half + start + n];
      return {parent: unpacked[start + n], link: value % UNDECIDED / 1000, isPreferred: n === 0 && value < UNDECIDED};
    });
    return links.filter(each => each.link > 0 || each.isPreferred);
  }

  // The scale is absolute: 0 for uniform links and 1 for a certain one, whatever the other children do.
  look(links) {
    const [best] = links ?? [], uniform = 1 / this.layer.parents.length;
    if (!best || (this.only !== undefined && best.parent !== this.only)) return {colour: "#ffffff", strength: 0};
    return {colour: colourOf(best.parent), strength: uniform < 1 ? Math.max(0, (best.link - uniform) / (1 - uniform)) : 1};
  }

  // Links that tie are no preference, and nor are those of a part that most likely has no parent.
  prefers(links, parent) {
    return Boolean(links?.[0]?.isPreferred) && links[0].parent === parent;
  }

  nameOf(parent) {
    const name = this.layer.parents[parent];
    return name === `${parent}` ? `${this.words.parent} ${name}` : name;
  }

  draw() {
    const {example, view, layer, words} = this, {noun} = this.data, isText = view.layout === "text";
    const mean = rows => (rows.reduce((sum, links) => sum + (links[0]?.link ?? 0), 0) / rows.length).toFixed(2);
    const others = `${counted(example.others, `${example.inData ? "other " : ""}${noun}`)}${example.label && ` of “${example.label}”`}`;
    const isGate = layer.kind === "experts", unlinked = view.unlinked[this.step], fallsShort = unlinked >= 0.005;
    this.heading = [capital(example.title), layer.name !== "layer" && `layer ${layer.name}`, !isGate && counted(this.count, "iteration")].filter(Boolean).join(", ");
    const even = fallsShort ? `an even split of its links would give ${((1 - unlinked) / layer.parents.length).toFixed(2)}` : `uniform is ${(1 / layer.parents.length).toFixed(2)}`;
    const why = isGate ? "" : " Some routers, such as leave-one-out, keep such a share for the chance that a child belongs to nothing.";
    this.part(".finding").textContent = [
      `${this.heading}: a ${words.child}'s strongest link is ${mean(this.own)} on average, where ${even}.`,
      fallsShort ? `Its links add up to less than 1: on average, ${unlinked.toFixed(2)} goes to no ${words.parent}.${why}` : "",
      example.answer ? `${this.data.counts.length > 1 ? "With its own iteration count, the" : "The"} model answers “${example.answer}”.` : "",
      view.numbers.length < view.total ? `Only ${view.numbers.length.toLocaleString("en")} of the ${view.total.toLocaleString("en")} ${words.children} are shown.` : "",
      view.layout === "list" ? `These ${words.children} have no known place on the input, so they are shown in order.` : "",
      view.layout === "parts" ? "Each number is the kind of a part." : "",
      view.truth?.some(parent => parent < 0) ? `Under “The true parents”, a white disc has none${view.layout === "parts" ? ": it is a stray part, or part of a decoy, a set of parts that do not fit together" : ""}.` : "",
    ].join(" ");
    const usual = `Usual for ${USUAL_FOR[view.layout] ? `${USUAL_FOR[view.layout]} in ` : ""}${others}`;
    const truth = view.truth?.map(parent => parent < 0 ? [] : [{parent, link: 1, isPreferred: true}]);
    const panels = [[`Links in this ${noun}`, this.own], [example.others ? usual : `No other ${noun} of this class was seen`, this.usual]];
    if (truth || example.picture) panels.push([truth ? "The true parents" : `The ${noun} itself`, truth]);
    this.part(".panels").classList.toggle("text", isText);
    this.part(".panels").replaceChildren(...panels.map(([title, rows]) => {
      const panel = isText ? this.passage(rows) : this.picture(rows);
      if (rows) this.listen(panel, title);
      return make("figure", {}, make("figcaption", {}, title), panel);
    }));
    this.choose(this.chosen);
  }

  passage(rows) {
    return make("div", {class: "passage", dir: "auto"}, ...rows.map((links, child) => {
      const {colour, strength} = this.look(links), opacity = 0.75 * strength;  // the text stays readable on it
      const span = make("span", {"data-child": child, class: links ? "" : "unknown"}, this.example.tokens[child]);
      span.style.backgroundColor = colour + Math.round(255 * opacity).toString(16).padStart(2, "0");
      span.classList.toggle("outlined", this.prefers(links, this.only));
      return span;
    }));
  }

  picture(rows) {
    const {example, view} = this, isOnImage = example.picture && (view.places || !rows);
    const height = isOnImage ? SIDE * example.aspect : SIDE, svg = make("svg:svg", {viewBox: `0 0 ${SIDE} ${height}`});
    if (isOnImage) {
      const href = `data:image/png;base64,${example.picture}`;
      svg.append(make("svg:image", {href, width: SIDE, height, opacity: rows ? 0.4 : 1, style: "image-rendering: pixelated"}));
    }
    if (rows) outlines(view, height).forEach(({x, y, radius, first, path}, child) => {
      const {colour, strength} = this.look(rows[child]), dashes = rows[child] ? "none" : "2 2";
      const rim = {cx: x.toFixed(1), cy: y.toFixed(1), r: radius.toFixed(1), stroke: "#555", "stroke-width": Math.min(0.7, radius / 20)};
      if (first) svg.append(make("svg:circle", {...rim, fill: "#fff", "fill-opacity": 0.45, "stroke-dasharray": dashes}));
      const outline = this.prefers(rows[child], this.only) ? {stroke: "#222", "stroke-width": 0.6} : {};
      svg.append(make("svg:path", {"data-child": child, d: path, fill: colour, "fill-opacity": strength.toFixed(3), ...outline}));
      const mark = view.kinds?.[child] ?? (view.layout === "list" && radius > 12 ? view.numbers[child] : undefined);
      const type = {x, y: y + 4, "text-anchor": "middle", "font-size": 11, "pointer-events": "none"};
      if (mark !== undefined) svg.append(make("svg:text", type, mark));
    });
    return svg;
  }

  listen(panel, title) {
    Object.assign(panel, {tabIndex: 0, role: "group", ariaLabel: `${title}. The arrow keys choose a ${this.words.child}.`});
    panel.addEventListener("pointerover", ({target}) => target.dataset.child && this.choose(Number(target.dataset.child)));
    panel.addEventListener("keydown", event => {
      const last = this.own.length - 1, now = this.chosen ?? -1;
      const next = {ArrowRight: now + 1, ArrowLeft: now - 1, PageDown: now + 20, PageUp: now - 20, Home: 0, End: last}[event.key];
      if (next === undefined) return;
      event.preventDefault();
      this.choose(Math.max(0, Math.min(next, last)));
    });
  }

  choose(child) {
    const {view, words, example} = this;
    this.chosen = child < this.own.length ? child : undefined;
    for (const each of this.root.querySelectorAll(".chosen")) each.classList.remove("chosen");
    for (const each of this.root.querySelectorAll(`[data-child="${child}"]`)) each.classList.add("chosen");
    if (this.chosen === undefined) {
      this.part(".readout").textContent = `For the numbers, point at a ${words.child}, or select a panel and press the left and right arrow keys.`;
      return;
    }
    const said = links => links ? links.map(each => `${each.link.toFixed(3)} to ${this.nameOf(each.parent)}`).join(", ") || "none" : "not known";
    const token = view.layout === "text" ? ` (${JSON.stringify(example.tokens[child])})` : "", parent = view.truth?.[child];
    const truth = parent === undefined ? "" : ` True parent: ${parent < 0 ? "none" : this.nameOf(parent)}.`;
    this.part(".readout").textContent =
      `${capital(words.child)} ${view.numbers[child]}${token}. Strongest links: ${said(this.own[child])}. Usually: ${said(this.usual[child])}.${truth}`;
  }

  drawKey() {
    const uniform = 1 / this.layer.parents.length;
    const isDrawn = links => links?.length && (links[0].link > uniform + 0.001 || this.prefers(links, links[0].parent));
    const strongest = [...this.own, ...this.usual].filter(isDrawn).map(links => links[0].parent);
    this.parents = [...new Set([...strongest, this.only, ...this.view.truth ?? []])].filter(parent => parent >= 0).sort((a, b) => a - b);
    const ramp = make("i");
    ramp.style.background = `linear-gradient(to right, #fff, ${colourOf(0)})`;
    this.ends = [`weak (≤ ${uniform.toFixed(2)})`, "certain (1)"];
    this.part(".scale").replaceChildren("Strongest link: ", this.ends[0], ramp, this.ends[1]);
    const buttons = this.parents.map(parent => {
      const children = make("small", {}, ` (${this.own.filter(links => this.prefers(links, parent)).length})`);
      const button = make("button", {type: "button", "aria-pressed": parent === this.only}, this.layer.parents[parent], children);
      button.style.borderLeftColor = colourOf(parent);
      button.addEventListener("click", () => {
        this.only = this.only === parent ? undefined : parent;
        for (const each of buttons) each.ariaPressed = each === button && this.only !== undefined;
        this.draw();
      });
      return button;
    });
    const {parent, child, children} = this.words;
    const words = `${capital(parent)}s, with how many ${children} prefer each. Choose one to outline those: `;
    const undecided = this.own.filter(links => !links[0]?.isPreferred).length;
    const rest = undecided ? ` ${undecided.toLocaleString("en")} prefer${undecided === 1 ? "s" : ""} none.` : "";
    this.part(".key").replaceChildren(...buttons.length ? [words, ...buttons, rest] : [`No ${child} prefers one ${parent} to the others.`]);
  }

  save(ending, content, type) {
    download(`${this.root.dataset.name} explorer.${ending}`, content, type);
  }

  asTable() {
    const {example, view, layer} = this, cells = ([best] = []) => [best?.isPreferred ? layer.parents[best.parent] : null, best?.link];
    const rows = view.numbers.map((number, child) => [
      this.root.dataset.name, example.title, layer.name, this.count, number, view.layout === "text" ? example.tokens[child] : null,
      view.places?.[child][1], view.places?.[child][0], ...cells(this.own[child]), ...cells(this.usual[child] ?? []),
    ]);
    const header = "model,example,layer,iterations,child,token,x,y,parent,link,usual_parent,usual_link";
    return [header, ...rows.map(row => row.map(csvCell).join(",")), ""].join("\n");
  }

  // The panels side by side, above the scale and the key.
  asFigure() {
    const svg = make("svg:svg", {"font-family": "sans-serif", "font-size": 12});
    const write = (x, y, text, more = {}) => svg.appendChild(make("svg:text", {x, y, ...more}, text));
    const box = (x, y, width, height, more) => svg.append(make("svg:rect", {x, y, width, height, ...more}));
    let left = 10, top = 60;
    write(10, 18, [this.root.dataset.name, this.heading].filter(Boolean).join(": "), {"font-weight": "bold"});
    for (const {firstChild: caption, lastChild: panel} of this.root.querySelectorAll("figure")) {
      const frame = panel.getBoundingClientRect(), isPicture = panel instanceof SVGElement;
      const [width, height] = isPicture ? [SIDE, panel.viewBox.baseVal.height] : [frame.width, frame.height];
      caption.textContent.match(/.{1,48}(\s|$)|.{1,48}/gsu).slice(0, 2).forEach((line, n, all) => write(left, 54 - 14 * (all.length - 1 - n), line));
      if (isPicture) svg.append(make("svg:g", {transform: `translate(${left} 60)`}, ...panel.cloneNode(true).children));
      else for (const span of panel.children) {
        const place = span.getClientRects()[0], [red, green, blue, opacity] = span.style.backgroundColor.match(/[\d.]+/g);
        if (!place) continue;
        const x = left + place.x - frame.x, y = 60 + place.y - frame.y;
        box(x, y, place.width, place.height, {fill: `rgb(${red},${green},${blue})`, "fill-opacity": opacity});
        write(x, y + 0.78 * place.height, span.textContent, {"font-family": "monospace", "font-size": 13.6, style: "white-space: pre"});
      }
      left += width + 10;
      top = Math.max(top, 60 + height + 20);
    }
    write(10, top, `Strongest link: ${this.ends[0]}`);
    for (let n = 0; n <= 10; n++) box(200 + 10 * n, top - 10, 10, 12, {fill: colourOf(0), "fill-opacity": n / 10});
    write(318, top, this.ends[1]);
    let x = left;
    for (const parent of this.parents) {
      const width = 28 + 7.5 * this.nameOf(parent).length;
      if (x + width > left) [x, top] = [10, top + 18];
      box(x, top - 10, 12, 12, {fill: colourOf(parent)});
      write(x + 16, top, this.nameOf(parent));
      x += width;
    }
    svg.setAttribute("viewBox", `0 0 ${left} ${top + 10}`);
    // XML cannot hold control characters, which tokens may be.
    return new XMLSerializer().serializeToString(svg).replace(/[^\t\n\r\x20-\uD7FF\uE000-\uFFFD\u{10000}-\u{10FFFF}]/gu, "\uFFFD");
  }
}

for (const root of document.querySelectorAll(".explorer")) new Explorer(root);
