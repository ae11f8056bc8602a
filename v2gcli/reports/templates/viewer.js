// An orthographic viewer with a depth buffer, for the geometry of previews.encode_geometry. It needs no WebGL.
const canvas = getElement("viewer-canvas");
const CANVAS_SIZE = canvas.width;
const INITIAL_CAMERA = { azimuth: 0.6, elevation: 0.5, zoom: 1 };
const SURFACE_COLOUR = [150, 180, 220];
let viewedGeometry, camera;

function decodeUint16(text) {
  return new Uint16Array(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);
}

/** Show a shape with its `name`, `dimensions`, `metadata` pairs and `geometry`. */
function openViewer({ name, dimensions, metadata, geometry }) {
  const { extents } = geometry;
  const diagonal = Math.hypot(...extents);
  const convertCoordinate = (level, index) => ((level / 0xffff - 0.5) * extents[index % 3]) / diagonal;
  viewedGeometry = {
    vertices: Float32Array.from(decodeUint16(geometry.vertices), convertCoordinate),
    faces: decodeUint16(geometry.faces),
  };
  camera = { ...INITIAL_CAMERA };
  getElement("viewer-name").textContent = name;
  getElement("viewer-details").textContent = formatShapeDetails({ dimensions, metadata });
  getElement("viewer").showModal();
  drawViewer();
}

function formatShapeDetails({ dimensions, metadata }) {
  return [formatDimensions(dimensions), ...metadata.map(([column, value]) => `${column}: ${value}`)].join(" · ");
}

/** Return each vertex as [pixel column, pixel row, depth]. A larger depth is nearer to the camera. */
function projectVertices(vertices) {
  const [sinAzimuth, cosAzimuth] = [Math.sin(camera.azimuth), Math.cos(camera.azimuth)];
  const [sinElevation, cosElevation] = [Math.sin(camera.elevation), Math.cos(camera.elevation)];
  const scale = 0.96 * CANVAS_SIZE * camera.zoom;
  return Array.from({ length: vertices.length / 3 }, (_, index) => {
    const [x, y, z] = vertices.subarray(3 * index, 3 * index + 3);
    const forward = x * sinAzimuth + y * cosAzimuth;
    return [
      CANVAS_SIZE / 2 + scale * (x * cosAzimuth - y * sinAzimuth),
      CANVAS_SIZE / 2 - scale * (z * cosElevation + forward * sinElevation),
      scale * (z * sinElevation - forward * cosElevation),
    ];
  });
}

function drawViewer() {
  const image = new ImageData(CANVAS_SIZE, CANVAS_SIZE);
  const depths = new Float32Array(CANVAS_SIZE ** 2).fill(-Infinity);

  function drawPixel(column, row, depth, brightness) {
    const pixel = row * CANVAS_SIZE + column;
    if (depth <= depths[pixel]) return;
    depths[pixel] = depth;
    for (let channel = 0; channel < 3; channel++) image.data[4 * pixel + channel] = SURFACE_COLOUR[channel] * brightness;
    image.data[4 * pixel + 3] = 255;
  }

  const clipRange = (low, high) => [Math.max(Math.ceil(low), 0), Math.min(Math.floor(high), CANVAS_SIZE - 1)];
  const computeBrightness = (x, y, z) => 0.35 + (0.8 * Math.abs(-0.35 * x - 0.5 * y + 0.79 * z)) / Math.hypot(x, y, z);

  function drawTriangle(...corners) {
    const [top, middle, bottom] = corners.sort((first, second) => first[1] - second[1]);
    const [u, v] = [middle, bottom].map((corner) => corner.map((value, axis) => value - top[axis]));
    const normal = [u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]];
    if (Math.abs(normal[2]) < 1e-6) return;
    const brightness = computeBrightness(...normal);
    const intersectEdge = (start, end, row) => start[0] + ((end[0] - start[0]) * (row - start[1])) / (end[1] - start[1] || 1);
    for (let [row, lastRow] = clipRange(top[1], bottom[1]); row <= lastRow; row++) {
      const long = intersectEdge(top, bottom, row);
      const short = row < middle[1] ? intersectEdge(top, middle, row) : intersectEdge(middle, bottom, row);
      for (let [column, last] = clipRange(Math.min(long, short), Math.max(long, short)); column <= last; column++) {
        const depth = top[2] - (normal[0] * (column - top[0]) + normal[1] * (row - top[1])) / normal[2];
        drawPixel(column, row, depth, brightness);
      }
    }
  }

  function drawSphere([x, y, depth], radius) {
    const depthCue = 0.85 + (0.6 * depth) / (CANVAS_SIZE * camera.zoom);
    for (let [row, lastRow] = clipRange(y - radius, y + radius); row <= lastRow; row++) {
      for (let [column, last] = clipRange(x - radius, x + radius); column <= last; column++) {
        const height = Math.sqrt(radius ** 2 - (column - x) ** 2 - (row - y) ** 2);
        if (height > 0) drawPixel(column, row, depth + height, depthCue * computeBrightness(column - x, row - y, height));
      }
    }
  }

  const { vertices, faces } = viewedGeometry;
  const points = projectVertices(vertices);
  for (let index = 0; index < faces.length; index += 3) {
    drawTriangle(points[faces[index]], points[faces[index + 1]], points[faces[index + 2]]);
  }
  const radius = Math.min((0.25 * CANVAS_SIZE) / Math.sqrt(points.length), 9);
  if (!faces.length) points.forEach((point) => drawSphere(point, radius));
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function moveCamera(azimuthChange, elevationChange, zoomFactor = 1) {
  camera.azimuth += azimuthChange;
  camera.elevation = Math.min(Math.max(camera.elevation + elevationChange, -Math.PI / 2), Math.PI / 2);
  camera.zoom = Math.min(Math.max(camera.zoom * zoomFactor, 0.5), 16);
  drawViewer();
}

const CAMERA_KEYS = {
  ArrowLeft: [-0.2, 0],
  ArrowRight: [0.2, 0],
  ArrowUp: [0, -0.2],
  ArrowDown: [0, 0.2],
  "+": [0, 0, 1.25],
  "-": [0, 0, 0.8],
};
let previousPointerEvent;
canvas.addEventListener("pointerdown", (event) => {
  canvas.setPointerCapture(event.pointerId);
  previousPointerEvent = event;
});
canvas.addEventListener("pointermove", (event) => {
  if (!canvas.hasPointerCapture(event.pointerId)) return;
  moveCamera((event.x - previousPointerEvent.x) / 100, (event.y - previousPointerEvent.y) / 100);
  previousPointerEvent = event;
});
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  moveCamera(0, 0, event.deltaY < 0 ? 1.15 : 1 / 1.15);
});
getElement("viewer").addEventListener("keydown", (event) => {
  if (!Object.hasOwn(CAMERA_KEYS, event.key) || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  moveCamera(...CAMERA_KEYS[event.key]);
});
