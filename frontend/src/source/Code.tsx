import type { Piece } from "./highlight";

export function Code({ pieces }: { pieces: readonly Piece[] }) {
  return (
    <code>
      {pieces.map(({ text, kind }, at) =>
        kind ? (
          <span key={at} class={`token-${kind}`}>
            {text}
          </span>
        ) : (
          text
        ),
      )}
    </code>
  );
}
