import { signal } from "@preact/signals";
import { reasonOf } from "../api/client";

/** Why the last thing that the user asked for was refused, where no form is there to say it. */
export const complaint = signal<string | null>(null);

export async function orComplain(request: Promise<unknown>): Promise<void> {
  try {
    await request;
    complaint.value = null;
  } catch (error) {
    complaint.value = reasonOf(error);
  }
}
