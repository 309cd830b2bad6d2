import { computed } from "@preact/signals";
import { useMemo, useRef, useState } from "preact/hooks";
import { unpack } from "../api/cells";
import type { Frame, ProgramState } from "../api/types";
import { run } from "../controls/actions";
import { finiteRange, scaleFor } from "../drawing/colours";
import { tensors, tensorsByName } from "../state/catalog";
import { canResume } from "../state/commands";
import { isConnected } from "../state/following";
import { pinned, togglePin } from "../state/selection";
import { program } from "../state/session";
import { Button } from "../widgets/Button";
import { Empty } from "../widgets/Empty";
import { Slider } from "../widgets/fields";
import { openMenu } from "../widgets/Menu";
import { useSize } from "../widgets/useSize";
import { asOnePage, layOutCards, layOutInputs, type Placed, type Slot } from "./cards";
import { choices, type Settings, settingsFor } from "./choices";
import { LiveControls } from "./LiveControls";
import { openCard } from "./opening";
import { RecordButton, Recordings } from "./Recorder";
import { type Painted, SectionCard } from "./SectionCard";
import { inputsOf, isOfBatch, type Source, sourcesOf, withGradients } from "./sources";
import { useFrames } from "./useFrames";
import { useThrottled } from "./useThrottled";

// Laying out every caption costs as much as drawing the pictures, and nobody reads 30 numbers a second.
const CAPTION_MS = 200;
const MOST_CAPTIONED_FPS = 15;

const sources = computed(() => sourcesOf(tensors.value, pinned.value));
const source = computed(() => {
  const chosen = choices.value.source;
  return chosen && sources.value.has(chosen) ? chosen : ([...sources.value.keys()][0] as Source);
});
const names = computed(() => sources.value.get(source.value) ?? []);
const hasExamples = computed(() => isOfBatch(tensors.value, names.value));
const inputs = computed(() => (hasExamples.value ? inputsOf(tensors.value) : []));
const singles = computed<Slot[]>(() => names.value.map((name) => ({ name })));
const pairs = computed(() => withGradients(tensorsByName.value, names.value));
const beneath = computed(() => new Set(pairs.value.flatMap((slot) => slot.beneath ?? [])));

export function LiveView() {
  return (
    <div class="live">
      <LiveControls
        source={source.value}
        sources={[...sources.value.keys()]}
        hasExamples={hasExamples.value}
        hasGradients={beneath.value.size > 0}
      />
      <Sections />
      <Recordings />
    </div>
  );
}

function paint(frame: Frame | null, { map, centred, shared_range }: Settings["colours"]): Map<string, Painted> {
  const parts = (frame?.sections ?? []).map((section) => ({
    section,
    cells: section.picture && unpack(section.picture),
  }));
  const mapped = parts.flatMap(({ section, cells }) =>
    cells && section.style !== "rgb" && !section.history.length ? [cells.numbers] : [],
  );
  const shared = shared_range ? finiteRange(mapped) : null;
  return new Map(
    parts.map((part) => {
      const scale = scaleFor(shared ?? finiteRange([part.cells?.numbers ?? []]), map, centred);
      return [part.section.name, { ...part, scale }];
    }),
  );
}

function whyNoPicture(name: string, frame: Frame | null, shown: ProgramState | null, held: boolean): string {
  if (held || !shown || !isConnected(shown)) return "Not captured in this frame";
  if (shown.stop) return "Captured when the program runs on";
  return frame?.missed.includes(name) ? "Not computed in the frames so far" : "Waiting for a frame…";
}

function momentText({ step, batch, part }: Frame): string {
  return `step ${step}${batch !== null ? `, evaluation batch ${batch}` : part ? `, pass ${part}` : ""}`;
}

function openCardMenu(event: MouseEvent, name: string, painted: Painted | undefined): void {
  openMenu(event, name, [
    { label: "Open in the viewer", run: () => openCard(name, painted) },
    { label: pinned.value.includes(name) ? "Unpin from Live" : "Pin to Live", run: () => togglePin(name) },
  ]);
}

function Sections() {
  const scroller = useRef<HTMLDivElement>(null);
  const view = useSize(scroller);
  const [scrolled, setScrolled] = useState(0);
  const [at, setAt] = useState<number | null>(null);
  const { size, gradients } = choices.value;
  const every = gradients ? pairs.value : singles.value;
  const above = useMemo(
    () => (view.width ? layOutInputs(inputs.value, size, view.width) : []),
    [inputs.value, size, view.width],
  );
  const slots = useMemo(() => every.filter(({ name }) => !above.some((card) => card.name === name)), [every, above]);
  const { cards, recorded, totalHeight } = useMemo(
    () => layOutCards(slots, size, view, scrolled),
    [slots, size, view, scrolled],
  );
  const settings = settingsFor([...above, ...cards].map((card) => card.name));
  const { frame, number, oldest, newest, problem } = useFrames(settings, at);
  const painted = useMemo(() => paint(frame, settings.colours), [frame, settings.colours]);
  const isFast = settings.fps > MOST_CAPTIONED_FPS && at === null;
  const captioned = useThrottled(painted, isFast ? CAPTION_MS : 0);
  const card = ({ name, ...box }: Placed) => (
    <SectionCard
      key={name}
      name={name}
      box={box}
      isBeneath={beneath.value.has(name)}
      painted={painted.get(name)}
      captioned={isFast && painted.has(name) ? captioned.get(name) : undefined}
      waiting={whyNoPicture(name, frame, program.value, at !== null || !settings.fps)}
      onOpen={() => openCard(name, painted.get(name))}
      onMenu={(event) => openCardMenu(event, name, painted.get(name))}
    />
  );
  const lacking = settings.tensors.length > 0 && !settings.tensors.some((name) => painted.has(name));
  return (
    <>
      {lacking && program.value?.stop && at === null && (
        <div class="notice">
          <span class="grow">Paused. Frames are captured while the program trains.</span>
          <Button disabled={!canResume.value} onClick={() => run({ action: "steps", steps: 3 })}>
            Train 3 steps
          </Button>
          <Button disabled={!canResume.value} onClick={() => run({ action: "continue" })}>
            Keep training
          </Button>
        </div>
      )}
      {above.length > 0 && (
        <div class="inputs" style={{ height: `${above[0]?.height}px` }}>
          {above.map(card)}
        </div>
      )}
      <div ref={scroller} class="cards" onScroll={(event) => setScrolled(event.currentTarget.scrollTop)}>
        {every.length ? <div style={{ height: `${totalHeight}px` }}>{cards.map(card)}</div> : <NothingToShow />}
      </div>
      <div class="bar timeline">
        <b role="status" aria-live="off" aria-label="Frame">
          {frame ? momentText(frame) : "no frame"}
        </b>
        <Slider label="Recent frames" value={at ?? number} min={oldest} max={newest} onChange={setAt} />
        {problem && <span class="problem clipped">{problem}</span>}
        {!settings.fps && <span class="tag">frozen</span>}
        <Button disabled={at === null} onClick={() => setAt(null)}>
          Back to live
        </Button>
        <RecordButton page={asOnePage(above, recorded)} />
      </div>
    </>
  );
}

function NothingToShow() {
  return tensors.value.length ? (
    <Empty title="Nothing is pinned">
      <p>Right-click any tensor in the list or the graph, and choose Pin to Live.</p>
    </Empty>
  ) : (
    <Empty title="No tensors yet">
      <p>Sections appear here as soon as the program calls its model or hands arrays to Beholder.</p>
    </Empty>
  );
}
