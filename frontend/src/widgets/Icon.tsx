const STROKES = {
  play: "M5 3l8 5-8 5z",
  step: "M8 2v7M5 6.5l3 3 3-3M7 13.5h2",
  over: "M2.5 8.5a5.7 5.7 0 0111-1.5M13.8 3.5V7.3H10M7.5 12h1",
  into: "M2.5 2.5h3a3 3 0 013 3V10M5.5 7.5l3 3 3-3M8 13.5h1",
  out: "M5.5 10.5V8a3 3 0 013-3H13M10.5 2l3 3-3 3M5 13.5h1",
  search: "M7 2.5a4.5 4.5 0 100 9 4.5 4.5 0 000-9zM10.3 10.3l3.2 3.2",
  undo: "M6 3L3 6l3 3M3 6h6.5a3.5 3.5 0 010 7H7",
  next: "M3 3.5l6 4.5-6 4.5zM12.5 3v10",
  pause: "M5.5 3v10M10.5 3v10",
  target: "M8 3.5a4.5 4.5 0 100 9 4.5 4.5 0 000-9zM8 1v4M8 11v4M1 8h4M11 8h4",
  spike: "M1.5 12h4L8 3l2.5 9h4",
  eject: "M8 3l5 6H3zM3 12.5h10",
  down: "M4.5 6.5L8 10l3.5-3.5",
  right: "M6.5 4.5L10 8l-3.5 3.5",
  left: "M9.5 4.5L6 8l3.5 3.5",
  close: "M4 4l8 8M12 4l-8 8",
  plus: "M8 3v10M3 8h10",
  minus: "M3 8h10",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  more: "M3 8h.5M7.75 8h.5M12.5 8h.5",
  download: "M8 2.5v7.5M5 7l3 3 3-3M3 13h10",
  warning: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  check: "M3 8.5l3.5 3.5L13 4.5",
  flask: "M5.5 2.5h5M6.5 2.5v4L3 13.5h10L9.5 6.5v-4M4.8 10h6.4",
  sliders: "M2 5h12M2 11h12M5.5 3v4M10.5 9v4",
  edit: "M3 13l.7-3L11 2.7 13.3 5 6 12.3z",
};

export type IconName = keyof typeof STROKES;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg class="icon" viewBox="0 0 16 16" aria-hidden="true">
      <path d={STROKES[name]} />
    </svg>
  );
}
