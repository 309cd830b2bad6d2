import { signal } from "@preact/signals";
import type { ComponentChildren, VNode } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { reasonOf } from "../api/client";
import { Button } from "./Button";

/** The one dialog that is open. */
export const dialog = signal<VNode | null>(null);

export function openDialog(content: VNode): void {
  dialog.value = content;
}

interface Props {
  title: string;
  children: ComponentChildren;
  wide?: boolean;
  /** If `run` fails, the dialog stays open and gives the reason. */
  submit?: { label: string; run: () => Promise<unknown> };
}

export function Dialog({ title, children, wide, submit }: Props) {
  const element = useRef<HTMLDialogElement>(null);
  const [problem, setProblem] = useState<string | null>(null);
  // A double click must not send the form twice.
  const isSent = useRef(false);
  const close = () => element.current?.close();
  useLayoutEffect(() => element.current?.showModal(), []);
  const onSubmit = (event: Event) => {
    event.preventDefault();
    if (!submit || isSent.current) return;
    isSent.current = true;
    submit.run().then(close, (error) => {
      isSent.current = false;
      setProblem(reasonOf(error));
    });
  };
  const onClose = () => {
    dialog.value = null;
  };
  return (
    <dialog ref={element} class={wide ? "wide" : ""} aria-label={title} onClose={onClose}>
      <form onSubmit={onSubmit}>
        <h2>{title}</h2>
        {children}
        {problem && (
          <p class="problem" role="alert">
            {problem}
          </p>
        )}
        <footer>
          <Button onClick={close}>{submit ? "Cancel" : "Close"}</Button>
          {submit && (
            <button type="submit" class="button primary">
              {submit.label}
            </button>
          )}
        </footer>
      </form>
    </dialog>
  );
}
