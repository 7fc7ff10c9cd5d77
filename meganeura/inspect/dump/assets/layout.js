// A layered layout from top to bottom. Rows have a bounded width, so a large graph grows downward, in its own order.
//
// Boxes come in an order in which edges run forward. Each has a `width`, a `height` and `sources`, the boxes that it
// reads from. An edge passes a row in a lane, which all edges from the same box share.

const BOX_GAP = 10;
const LANE_GAP = 6;
const LOOK_BACK = 6; // rows by which a box may rise above the last one
const SWEEPS = 6;

function assignRows(boxes, room) {
  const used = [];
  const fits = (box, row) => !used[row] || used[row] + box.width <= room;
  const put = (box, row) => {
    box.row = row;
    used[row] = (used[row] ?? 0) + box.width + BOX_GAP;
  };
  const readers = new Map(boxes.map((box) => [box, []]));
  for (const box of boxes) {
    // With no room to share, the rows keep the boxes' order.
    let row = room ? largest([used.length - LOOK_BACK, ...box.sources.map((x) => x.row + 1)]) : used.length;
    while (!fits(box, row)) row++;
    put(box, row);
    for (const source of box.sources) readers.get(source).push(box);
  }
  // A box sinks toward its readers if that shortens more edges than it stretches.
  for (const box of [...boxes].reverse()) {
    if (!room || readers.get(box).length <= box.sources.length) continue;
    let row = readers.get(box).reduce((least, x) => Math.min(least, x.row), Infinity) - 1;
    while (row > box.row && !fits(box, row)) row--;
    used[box.row] -= box.width + BOX_GAP;
    put(box, row);
  }
  const rows = used.map(() => []);
  for (const box of boxes) rows[box.row].push(Object.assign(box, { above: [], below: [], lanes: [] }));
  const kept = rows.filter((row) => row.length);
  kept.forEach((row, i) => row.forEach((box) => (box.row = i)));
  return kept;
}

function addLanes(boxes, rows) {
  const link = (upper, lower) => {
    upper.below.push(lower);
    lower.above.push(upper);
  };
  const edges = [];
  for (const box of boxes) {
    for (const source of box.sources) {
      const passed = box.row - source.row - 1;
      while (source.lanes.length < passed) {
        const lane = {
          lane: true,
          width: 0,
          height: 0,
          above: [],
          below: [],
          row: source.row + source.lanes.length + 1,
        };
        link(source.lanes.at(-1) ?? source, lane);
        source.lanes.push(lane);
        rows[lane.row].push(lane);
      }
      link(source.lanes[passed - 1] ?? source, box);
      edges.push([source, ...source.lanes.slice(0, passed), box]);
    }
  }
  return edges;
}

// Puts a row's centres as near to their wishes as its order and gaps allow, by pooling neighbours that collide.
function spread(row, left, right) {
  const pools = [];
  let offset = 0;
  row.forEach((item, i) => {
    const previous = row[i - 1];
    if (previous) offset += (previous.width + item.width) / 2 + (previous.lane && item.lane ? LANE_GAP : BOX_GAP);
    const weight = item.lane ? 4 : 1; // straight lanes are easier to follow
    const pool = { first: i, weight, x: item.wish - offset };
    while (pools.length && pools.at(-1).x > pool.x) {
      const other = pools.pop();
      pool.x = (pool.x * pool.weight + other.x * other.weight) / (pool.weight + other.weight);
      pool.weight += other.weight;
      pool.first = other.first;
    }
    pools.push(pool);
    item.x = offset;
  });
  const least = left + row[0].width / 2;
  const most = right - offset - row.at(-1).width / 2;
  pools.forEach((pool, i) => {
    const shift = Math.max(least, Math.min(most, pool.x));
    for (const item of row.slice(pool.first, pools[i + 1]?.first)) item.x += shift;
  });
}

function assignColumns(rows) {
  const needed = (row) => sum(row.map((item) => item.width + (item.lane ? LANE_GAP : BOX_GAP))) + BOX_GAP;
  const half = largest(rows.map(needed)) / 2;
  for (let sweep = 0; sweep <= 2 * SWEEPS; sweep++) {
    const down = sweep % 2 === 0;
    for (const row of down ? rows : [...rows].reverse()) {
      for (const item of row) {
        const near = down ? item.above : item.below;
        const lanes = item.lane ? near.filter((other) => other.lane) : [];
        const guides = lanes.length ? lanes : near;
        item.wish = guides.length ? sum(guides.map((other) => other.x)) / guides.length : (item.x ?? 0);
      }
      // The early sweeps order each row by its neighbours, which removes crossings; the later ones straighten.
      if (sweep <= SWEEPS) row.sort((a, b) => a.wish - b.wish);
      spread(row, -half, half);
    }
  }
}

// Gives each box its `left` and `top`. Returns the size of the whole, and each edge's ends and SVG path.
function layOut(boxes, room, gap) {
  if (!boxes.length) return { width: 0, height: 0, edges: [] };
  const rows = assignRows(boxes, room);
  const edges = addLanes(boxes, rows);
  assignColumns(rows);
  const left = rows.reduce((least, row) => Math.min(least, row[0].x - row[0].width / 2), Infinity);
  let bottom = 0;
  rows.forEach((row, i) => {
    // Edges that go far sideways get more height to do it in.
    const sideways = largest(row.flatMap((item) => item.above.map((other) => Math.abs(other.x - item.x))));
    const top = i && bottom + gap + Math.min(gap, sideways / 12);
    bottom = top + largest(row.map((item) => item.height));
    for (const item of row) Object.assign(item, { left: item.x - item.width / 2 - left, top, bottom });
  });
  // An edge meets a box on the side of its other end.
  const port = (item, other) => item.x - left + Math.tanh((other.x - item.x) / (item.width || 1)) * item.width * 0.4;
  const path = (stops) => {
    let x = port(stops[0], stops[1]);
    let d = `M${x} ${stops[0].top + stops[0].height}`;
    stops.slice(1).forEach((item, i) => {
      const [from, middle, next] = [stops[i].bottom, (stops[i].bottom + item.top) / 2, port(item, stops[i])];
      d += `V${from}C${x} ${middle} ${next} ${middle} ${next} ${item.top}`;
      x = next;
    });
    return d;
  };
  return {
    width: largest(rows.map((row) => row.at(-1).left + row.at(-1).width)),
    height: bottom,
    edges: edges.map((stops) => ({ from: stops[0], to: stops.at(-1), path: path(stops) })),
  };
}
