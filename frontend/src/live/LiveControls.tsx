import { useState } from "preact/hooks";
import { Button } from "../widgets/Button";
import { Checkbox, Select, WholeNumber } from "../widgets/fields";
import { type Choices, choices, choose } from "./choices";
import type { Source } from "./sources";

const MODE_WORDS = { values: "Values", variance: "Variance", change: "Change" };
const MOST_FRAMES = 150;

interface Props {
  source: Source;
  sources: Source[];
  /** Whether any section of the source is of a batch, and whether any has a gradient to go beneath it. */
  hasExamples: boolean;
  hasGradients: boolean;
}

export function LiveControls({ source, sources, hasExamples, hasGradients }: Props) {
  const [expanded, setExpanded] = useState(false);
  const { mode, window, fps, batch_element, colours, show_all, size, gradients } = choices.value;
  const colour = (fields: Partial<Choices["colours"]>) => choose({ colours: { ...colours, ...fields } });
  return (
    <>
      <div class="bar wrapping">
        <Select label="Source" value={source} options={sources} onChange={(chosen) => choose({ source: chosen })} />
        <Select
          label="Mode"
          value={mode}
          options={["values", "variance", "change"]}
          textOf={(each) => MODE_WORDS[each]}
          onChange={(chosen) => choose({ mode: chosen })}
        />
        {mode === "variance" && (
          <span class="field">
            over
            <WholeNumber
              label="Frames of variance"
              value={window}
              min={2}
              max={MOST_FRAMES}
              onChange={(frames) => choose({ window: frames })}
            />
          </span>
        )}
        {hasExamples && (
          <span class="field">
            Example
            <WholeNumber
              label="Batch element"
              value={batch_element}
              max={1e9}
              onChange={(at) => choose({ batch_element: at })}
            />
          </span>
        )}
        <span class="field">
          Frames/s
          <WholeNumber label="Frames per second" value={fps} max={60} onChange={(rate) => choose({ fps: rate })} />
        </span>
        <span class="grow" />
        <Button kind="quiet" icon="sliders" pressed={expanded} onClick={() => setExpanded(!expanded)}>
          Display
        </Button>
      </div>
      {expanded && (
        <div class="bar wrapping">
          <Select
            label="Colour map"
            value={colours.map}
            options={["viridis", "magma", "inferno", "plasma", "grey"]}
            onChange={(map) => colour({ map })}
          />
          <Select
            label="Section size"
            value={size}
            options={["small", "medium", "large", "full"]}
            onChange={(chosen) => choose({ size: chosen })}
          />
          {hasGradients && (
            <Checkbox
              label="Gradients beneath"
              title="Show each layer's gradient beneath its activation"
              checked={gradients}
              onChange={(shown) => choose({ gradients: shown })}
            />
          )}
          <Checkbox
            label="Centre on zero"
            title="Data of both signs gets a two-sided map, with zero in its middle"
            checked={colours.centred}
            onChange={(centred) => colour({ centred })}
          />
          <Checkbox
            label="One range"
            title="One colour range over all cards on screen, not one each"
            checked={colours.shared_range}
            onChange={(shared) => colour({ shared_range: shared })}
          />
          <Checkbox
            label="Show all data"
            title="Send large tensors in full, up to a million elements each. This slows training."
            checked={show_all}
            onChange={(all) => choose({ show_all: all })}
          />
        </div>
      )}
    </>
  );
}
