"use strict";

const INT16_MAX = 32767;
const DRAG_RADIANS_PER_PIXEL = 1 / 80;
const KEY_ROTATIONS = { ArrowLeft: [-0.2, 0], ArrowRight: [0.2, 0], ArrowUp: [0, -0.2], ArrowDown: [0, 0.2] };
const MESH_RADIUS_FRACTION = 0.65; // Of the canvas size.
const AMBIENT_LIGHT = 0.2;
const VESSEL_COLOR = [190, 200, 212];
const SAC_COLOR = [255, 176, 0];
const EDGE_TOLERANCE = 1e-4; // In barycentric coordinates; avoids gaps between adjacent triangles.
const MIN_PROJECTED_AXIS_LENGTH = 0.6; // A shorter axis is nearly parallel to the viewing direction.
const SCALE_BAR_MM = 5;

document.querySelectorAll(".slices").forEach(initializeSliceViewer);
document.querySelectorAll("canvas").forEach(initializeMeshViewer);

function initializeSliceViewer(figure) {
  const contourPaths = figure.dataset.contours.split("|");
  const positions = figure.dataset.positions.split("|");
  const slider = figure.querySelector("input");
  const image = figure.querySelector("image");
  const showSlice = () => {
    image.setAttribute("y", -slider.value * image.getAttribute("width"));
    figure.querySelector(".contour").setAttribute("d", contourPaths[slider.value]);
    figure.querySelector("output").textContent = positions[slider.value];
  };
  slider.addEventListener("input", showSlice);
  figure.querySelector("svg").addEventListener("wheel", (event) => {
    const previousValue = slider.value;
    slider.stepUp(-Math.sign(event.deltaY));
    if (slider.value !== previousValue) event.preventDefault(); // At either end of the stack, the page scrolls.
    showSlice();
  }, { passive: false });
}

// The mesh is rasterized in software, because printing and remote desktops often lack WebGL.
function initializeMeshViewer(canvas) {
  const mesh = decodeMesh(canvas.dataset);
  // The screen's right, down and depth directions in RAS. The initial view is anterior.
  const axes = [[-1, 0, 0], [0, 0, -1], [0, -1, 0]];
  const rotateView = (...angles) => {
    angles.forEach((angle, axisIndex) => {
      const screenAxis = axes[axisIndex];
      const depthAxis = axes[2];
      axes[axisIndex] = screenAxis.map((value, index) => Math.cos(angle) * value - Math.sin(angle) * depthAxis[index]);
      axes[2] = screenAxis.map((value, index) => Math.sin(angle) * value + Math.cos(angle) * depthAxis[index]);
    });
    drawMesh(canvas, mesh, axes);
    drawAnnotations(canvas, mesh, axes);
  };
  canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
  canvas.addEventListener("pointermove", (event) => {
    if (event.buttons) rotateView(event.movementX * DRAG_RADIANS_PER_PIXEL, event.movementY * DRAG_RADIANS_PER_PIXEL);
  });
  canvas.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(KEY_ROTATIONS, event.key)) return;
    event.preventDefault();
    rotateView(...KEY_ROTATIONS[event.key]);
  });
  rotateView(0, 0);
}

// The inverse of `encode_surface_mesh` in finding_views.py.
function decodeMesh(attributes) {
  const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const isSac = decodeBase64(attributes.sac);
  const vertices = new Int16Array(decodeBase64(attributes.vertices).buffer);
  const faces = new (isSac.length > 2 ** 16 ? Uint32Array : Uint16Array)(decodeBase64(attributes.faces).buffer);
  return { isSac, vertices, faces, normals: computeVertexNormals(vertices, faces), radiusMm: Number(attributes.radius) };
}

function computeVertexNormals(vertices, faces) {
  const normals = new Float32Array(vertices.length);
  for (let offset = 0; offset < faces.length; offset += 3) {
    const getEdge = (corner, axis) => vertices[3 * faces[offset + corner] + (axis % 3)] - vertices[3 * faces[offset] + (axis % 3)];
    for (let axis = 0; axis < 3; axis++) {
      const crossProduct = getEdge(1, axis + 1) * getEdge(2, axis + 2) - getEdge(1, axis + 2) * getEdge(2, axis + 1);
      for (let corner = 0; corner < 3; corner++) normals[3 * faces[offset + corner] + axis] += crossProduct;
    }
  }
  return normals;
}

function projectVector(axis, vectors, index) {
  return axis[0] * vectors[3 * index] + axis[1] * vectors[3 * index + 1] + axis[2] * vectors[3 * index + 2];
}

// An orthographic projection with a depth buffer and Gouraud shading.
function drawMesh(canvas, { isSac, vertices, faces, normals }, axes) {
  const size = canvas.width;
  const context = canvas.getContext("2d");
  const scale = MESH_RADIUS_FRACTION * size / INT16_MAX;
  const [x, y, z] = axes.map((axis) => Float32Array.from(isSac, (_, index) => size / 2 + scale * projectVector(axis, vertices, index)));
  const brightness = Float32Array.from(isSac, (_, index) => {
    const normalLength = Math.hypot(...normals.subarray(3 * index, 3 * index + 3)) || 1;
    return AMBIENT_LIGHT + (1 - AMBIENT_LIGHT) * Math.abs(projectVector(axes[2], normals, index)) / normalLength;
  });

  const imageData = context.createImageData(size, size);
  const depthBuffer = new Float32Array(size * size).fill(Infinity);
  for (let pixel = 0; pixel < depthBuffer.length; pixel++) imageData.data[4 * pixel + 3] = 255;
  for (let offset = 0; offset < faces.length; offset += 3) {
    const a = faces[offset];
    const b = faces[offset + 1];
    const c = faces[offset + 2];
    const area = (x[b] - x[a]) * (y[c] - y[a]) - (x[c] - x[a]) * (y[b] - y[a]);
    const getMinPixel = (values) => Math.max(0, Math.ceil(Math.min(values[a], values[b], values[c])));
    const getMaxPixel = (values) => Math.min(size - 1, Math.max(values[a], values[b], values[c]));
    for (let row = getMinPixel(y); row <= getMaxPixel(y); row++) {
      for (let column = getMinPixel(x); column <= getMaxPixel(x); column++) {
        const u = ((x[b] - column) * (y[c] - row) - (x[c] - column) * (y[b] - row)) / area;
        const v = ((x[c] - column) * (y[a] - row) - (x[a] - column) * (y[c] - row)) / area;
        const interpolate = (values) => u * values[a] + v * values[b] + (1 - u - v) * values[c];
        const pixel = row * size + column;
        const isVisible = Math.min(u, v, 1 - u - v) > -EDGE_TOLERANCE && interpolate(z) < depthBuffer[pixel];
        if (!isVisible) continue;
        depthBuffer[pixel] = interpolate(z);
        for (let channel = 0; channel < 3; channel++) {
          const color = VESSEL_COLOR[channel] + interpolate(isSac) * (SAC_COLOR[channel] - VESSEL_COLOR[channel]);
          imageData.data[4 * pixel + channel] = interpolate(brightness) * color;
        }
      }
    }
  }
  context.putImageData(imageData, 0, 0);
}

// The orientation labels and the scale bar.
function drawAnnotations(canvas, { radiusMm }, axes) {
  const size = canvas.width;
  const context = canvas.getContext("2d");
  context.font = `${size / 20}px system-ui, sans-serif`;
  context.textAlign = "center";
  context.textBaseline = "middle";
  context.lineWidth = 4;
  context.fillStyle = "#8fd3ff";
  ["RL", "AP", "SI"].forEach((labels, axisIndex) => {
    const direction = [axes[0][axisIndex], axes[1][axisIndex]];
    const length = Math.hypot(...direction);
    if (length < MIN_PROJECTED_AXIS_LENGTH) return;
    [1, -1].forEach((sign, labelIndex) => {
      const position = direction.map((value) => size * (0.5 + 0.46 * sign * value / length));
      context.strokeText(labels[labelIndex], ...position);
      context.fillText(labels[labelIndex], ...position);
    });
  });
  context.fillStyle = "#fff";
  context.textAlign = "left";
  context.fillRect(size * 0.05, size * 0.955, SCALE_BAR_MM * MESH_RADIUS_FRACTION * size / radiusMm, 4);
  context.fillText(`${SCALE_BAR_MM} mm`, size * 0.05, size * 0.92);
}
