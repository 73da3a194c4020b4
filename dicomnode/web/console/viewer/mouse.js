// What the mouse, a pen or a finger does in a viewport.

const CLICK_PX = 4; // a shorter drag is a click
const WHEEL_PX = 40; // a touchpad sends many small steps, and a wheel one large step per notch
const DOUBLE_CLICK_MS = 500;

// The second half of a double click lands on the image if the first has closed a dialog above it.
let lastPressElsewhere = null;
addEventListener("pointerdown", (event) => event.target.matches?.("canvas") || (lastPressElsewhere = event), true);
const isSecondClick = ({ timeStamp, clientX, clientY }, first = lastPressElsewhere) =>
  first && timeStamp - first.timeStamp < DOUBLE_CLICK_MS && Math.hypot(clientX - first.clientX, clientY - first.clientY) < CLICK_PX;

/** `marked(draft)` takes each finished mark. Without it, the marking tools pan. */
export function followMouse(viewport, marked) {
  const { canvas, look } = viewport;
  let drag = null;
  let rolled = 0;

  function flat(event) {
    const { left, top } = canvas.getBoundingClientRect();
    const onCanvas = { x: event.clientX - left, y: event.clientY - top };
    const { x, y } = viewport.view.inverse().transformPoint(onCanvas);
    return [x, y];
  }

  /** Each takes the event that begins a drag, and returns what to do as it goes on. */
  const tools = {
    mark: (start) => drawing("line", start),
    box: (start) => drawing("box", start),
    window() {
      const { width_hu, level_hu } = look.window;
      const { suvTop } = look;
      return (dx, dy) => {
        if (viewport.stack.modality === "PT") return look.set({ suvTop: stretched(suvTop, dy, 0.5, 200) });
        const level = level_hu + (dy * Math.max(width_hu, 100)) / 500;
        look.set({ window: { width_hu: stretched(width_hu, dx, 1, 10000), level_hu: level } });
      };
    },
    pan() {
      const [[x, y], pxPerMm] = [viewport.centre, viewport.view.a];
      return (dx, dy) => viewport.move({ centre: [x - dx / pxPerMm, y - dy / pxPerMm] });
    },
  };

  function drawing(shape, start) {
    if (!marked) return tools.pan();
    const from = flat(start);
    viewport.draft = { shape, from, to: from, isOpen: true };
    return (dx, dy, event) => {
      if (viewport.draft) viewport.draft.to = Math.hypot(dx, dy) < CLICK_PX ? from : flat(event);
    };
  }

  canvas.onpointerdown = (event) => {
    if (drag || event.button > 2 || viewport.shown === null || isSecondClick(event)) return;
    const tool = [event.shiftKey ? "pan" : look.tool, "pan", "window"][event.button];
    viewport.draft = viewport.crosshair = null;
    drag = { start: event, follow: tools[tool](event) };
    canvas.setPointerCapture(event.pointerId);
    event.preventDefault();
    canvas.focus({ focusVisible: false });
  };
  canvas.onpointermove = (event) => {
    if (!viewport.stack) return;
    drag?.follow(event.clientX - drag.start.clientX, event.clientY - drag.start.clientY, event);
    viewport.pointer = flat(event);
    viewport.redraw();
  };
  canvas.onpointerup = () => {
    if (drag && viewport.draft?.isOpen) marked(viewport.draft);
    drag = null;
  };
  canvas.onpointercancel = () => (drag = viewport.draft = null);
  canvas.onpointerleave = () => ((viewport.pointer = null), viewport.redraw());
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onwheel = (event) => {
    event.preventDefault();
    if (drag || !viewport.stack) return;
    const px = event.deltaMode ? Math.sign(event.deltaY) * 100 : event.deltaY;
    if (event.ctrlKey || event.metaKey) {
      return viewport.zoom(Math.exp(-Math.sign(px) * Math.min(Math.abs(px), 20) / 100), flat(event));
    }
    rolled = rolled * px > 0 ? rolled + px : px;
    if (Math.abs(rolled) < WHEEL_PX) return;
    viewport.scroll(Math.sign(rolled) * Math.max(Math.round(Math.abs(rolled) / 120), 1));
    rolled = 0;
  };
}

const stretched = (value, px, low, high) => Math.min(Math.max(value * Math.exp(px / 250), low), high);
