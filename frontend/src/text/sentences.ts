/** The server words a reason to follow a colon. This makes it fit to stand alone. */
export function capitalised(text: string): string {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
