import { computed } from "@preact/signals";
import { useId, useRef, useState } from "preact/hooks";
import { wantedVariables } from "../locals/LocalsPanel";
import { tensors } from "../state/catalog";
import { useFetched } from "../state/fetched";
import { type Completion, complete } from "./completion";

const names = computed(() => tensors.value.filter((row) => row.kind !== "point").map((row) => row.name));

interface Props {
  label: string;
  placeholder: string;
  value: string;
  onInput: (text: string) => void;
}

/** Tab takes the first completion. Enter takes one only after an arrow key, and otherwise submits the form. */
export function ExpressionInput({ label, placeholder, value, onInput }: Props) {
  const input = useRef<HTMLInputElement>(null);
  const id = useId();
  const [{ offers, chosen }, setList] = useState({ offers: [] as Completion[], chosen: -1 });
  const variables = useFetched(value ? wantedVariables("", 0) : null).value?.variables ?? [];
  const close = () => setList({ offers: [], chosen: -1 });
  const accept = ({ text, caret }: Completion) => {
    if (input.current) input.current.value = text;
    input.current?.setSelectionRange(caret, caret);
    onInput(text);
    close();
  };
  const onKeyDown = (event: KeyboardEvent) => {
    if (!offers.length) return;
    const offer = offers[event.key === "Tab" ? Math.max(0, chosen) : chosen];
    if (event.key === "ArrowDown") setList({ offers, chosen: (chosen + 1) % offers.length });
    else if (event.key === "ArrowUp") setList({ offers, chosen: (chosen > 0 ? chosen : offers.length) - 1 });
    else if (offer && (event.key === "Tab" || event.key === "Enter")) accept(offer);
    else if (event.key === "Escape") close();
    else {
      // These keep their usual meaning, and leave the place that the offers were for.
      if (["Enter", "ArrowLeft", "ArrowRight", "Home", "End"].includes(event.key)) close();
      return;
    }
    event.preventDefault();
  };
  return (
    <span class="expression grow">
      <input
        ref={input}
        type="text"
        role="combobox"
        aria-label={label}
        aria-expanded={offers.length > 0}
        aria-controls={id}
        aria-activedescendant={chosen < 0 ? undefined : `${id}-${chosen}`}
        autocomplete="off"
        spellcheck={false}
        placeholder={placeholder}
        value={value}
        onKeyDown={onKeyDown}
        onBlur={close}
        onInput={({ currentTarget: { value: text, selectionStart } }) => {
          onInput(text);
          const found = complete(text, selectionStart ?? text.length, [
            ...new Set([...variables.map((each) => each.name), ...names.value]),
          ]);
          setList({ offers: found.filter((offer) => offer.text !== text), chosen: -1 });
        }}
      />
      {offers.length > 0 && input.current && (
        <div id={id} class="menu completions" role="listbox" aria-label="Completions" style={placeBy(input.current)}>
          {offers.map((offer, at) => (
            <button
              key={offer.label}
              id={`${id}-${at}`}
              type="button"
              role="option"
              class="clipped"
              tabIndex={-1}
              aria-selected={at === chosen}
              onMouseDown={(event) => event.preventDefault()}
              onClick={() => accept(offer)}
            >
              {offer.label}
            </button>
          ))}
        </div>
      )}
    </span>
  );
}

function placeBy(input: HTMLElement) {
  const { left, top, bottom, width } = input.getBoundingClientRect();
  const side = bottom > window.innerHeight - 220 ? { bottom: `${window.innerHeight - top}px` } : { top: `${bottom}px` };
  return { left: `${left}px`, width: `${width}px`, ...side };
}
