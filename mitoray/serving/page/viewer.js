// The deep-zoom viewer. Its coordinates are the image's own pixels, and zoom 0 shows them 1:1.
const RING_UM = 11, HEAT_UM = 300, HEAT_PX = 256;
const INKS = { model: "#ffe14d", doubtful: "#ffe14d", mitosis: "#19f08c", atypical: "#ff2bd1", rejected: "#9aa7ba" };
const map = L.map("view", {
  crs: L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) }),
  zoomSnap: 0, maxZoom: 3, minZoom: -14, wheelPxPerZoomLevel: 40, attributionControl: false,
  preferCanvas: true, fadeAnimation: false, zoomAnimation: false, doubleClickZoom: false,
}).setView([0, 0], 0);
new ResizeObserver(() => map.invalidateSize()).observe($("view"));
map.createPane("heat").style.zIndex = 300;

const at = (x, y) => L.latLng(y, x);
const toRing = (ring) => ring.map(([x, y]) => at(x, y));
const toBounds = ([left, top, right, bottom]) => L.latLngBounds(at(left, top), at(right, bottom));

// Tiles that `paint(pen, halvings, column, row, signal)` draws. It may return a promise.
const Tiles = L.GridLayer.extend({
  createTile({ x, y, z }, done) {
    const canvas = make("canvas", { width: this.options.tileSize, height: this.options.tileSize });
    canvas.request = new AbortController();
    const painted = this.options.paint(canvas.getContext("2d"), -z, x, y, canvas.request.signal);
    Promise.resolve(painted).then(() => done(null, canvas), (error) => done(error, canvas));
    return canvas;
  },

  // Tiles overlap by a hair, or seams would show between whole zoom levels.
  _initTile(tile) {
    L.GridLayer.prototype._initTile.call(this, tile);
    tile.style.width = tile.style.height = `${this.options.tileSize + 0.8}px`;
  },
});

const ScaleBar = L.Control.Scale.extend({
  _update() {
    const umPerPx = viewer.mpp / 2 ** map.getZoom(), um = this._getRoundNum(100 * umPerPx);
    this._mScale.hidden = !viewer.mpp;
    this._updateScale(this._mScale, um < 1000 ? `${um} µm` : `${um / 1000} mm`, um / (100 * umPerPx));
  },
});

const viewer = {
  mpp: null, bounds: null, tiles: null, layers: {},

  // Shows an image of `size`, and fits the part within `bounds`.
  open(size, bounds, mpp, tileSize, paint) {
    this.clear();
    Object.assign(this, { mpp, bounds });
    const whole = toBounds([0, 0, ...size]);
    map.invalidateSize().setMinZoom(-14);
    map.setMinZoom(Math.min(map.getBoundsZoom(toBounds(bounds)), 1) - 1).fitBounds(toBounds(bounds), { animate: false });
    this.tiles = new Tiles({ paint, tileSize, bounds: whole, minZoom: -20, maxNativeZoom: 0, updateWhenIdle: false });
    this.tiles.on("tileunload", ({ tile }) => tile.request.abort()).addTo(map);
    scaleBar._update();
  },

  clear() {
    this.tiles?.remove();
    Object.keys(this.layers).forEach((name) => this.show(name, []));
    Object.assign(this, { mpp: null, tiles: null });
    scaleBar._update();
  },

  // Puts `parts` in the place of the layer of that name.
  show(name, parts) {
    this.layers[name]?.remove();
    this.layers[name] = L.layerGroup(parts).addTo(map);
  },

  // Centres a cell, among its neighbours.
  look(x, y) {
    const zoom = Math.log2(Math.min(map.getSize().x, map.getSize().y) / (110 / this.mpp));
    map.setView(at(x, y), zoom, { animate: false });
  },

  get ringPx() {
    return Math.max(2.5, (RING_UM / this.mpp) * 2 ** map.getZoom());
  },

  // A ring around a cell, in the ink of its kind.
  ring({ x, y }, kind) {
    const dashArray = kind === "doubtful" ? "3 6" : null;
    const style = { color: INKS[kind], weight: 2.5, dashArray, fill: false, interactive: false };
    return L.circleMarker(at(x, y), { radius: this.ringPx, ...style });
  },

  outline: (rings, color, more = {}) => L.polygon(rings.map(toRing), { color, weight: 3, fill: false, interactive: false, ...more }),

  // The density of some cells, from clear through yellow to red.
  heat(cells) {
    const [left, top, right, bottom] = this.bounds, scale = HEAT_PX / Math.max(right - left, bottom - top);
    const [width, height] = [right - left, bottom - top].map((side) => Math.ceil(side * scale));
    const sigma = Math.max(1, Math.min((HEAT_UM / this.mpp) * scale, HEAT_PX / 16)), reach = Math.ceil(2.5 * sigma);
    const density = new Float32Array(width * height);
    for (const cell of cells) {
      const [x, y] = [(cell.x - left) * scale - 0.5, (cell.y - top) * scale - 0.5];
      for (let row = Math.max(0, Math.round(y) - reach); row <= Math.min(height - 1, y + reach); row++) {
        for (let column = Math.max(0, Math.round(x) - reach); column <= Math.min(width - 1, x + reach); column++) {
          density[row * width + column] += Math.exp(-((column - x) ** 2 + (row - y) ** 2) / (2 * sigma ** 2));
        }
      }
    }
    const peak = density.reduce((most, value) => Math.max(most, value), 6), pixels = new ImageData(width, height);
    density.forEach((value, index) => pixels.data.set([255, 230 * (1 - value / peak), 0, 210 * (value / peak - 0.15)], 4 * index));
    const canvas = make("canvas", { width, height });
    canvas.getContext("2d").putImageData(pixels, 0, 0);
    return L.svgOverlay(canvas, toBounds([left, top, left + width / scale, top + height / scale]), { pane: "heat" });
  },
};
const scaleBar = new ScaleBar({ imperial: false, position: "topright" }).addTo(map);

map.on("zoomend", () => {
  if (!viewer.mpp) return;
  for (const name of ["marks", "added"]) viewer.layers[name]?.eachLayer((ring) => ring.setRadius(viewer.ringPx));
  viewer.layers.current?.eachLayer((ring) => ring.setRadius(viewer.ringPx + 6));
  map.getPane("heat").hidden = viewer.ringPx > 9; // it would tint the cells that are to be judged
});
