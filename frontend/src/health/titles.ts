import type { Finding } from "../api/types";

export const TITLES: Record<Finding["rule"], string> = {
  dead_relu: "Dead ReLUs",
  saturated: "Saturated activation",
  vanishing_gradient: "Vanishing gradient",
  exploding_gradient: "Exploding gradient",
  no_gradient: "No gradient",
  never_changes: "Weight never changes",
  broadcast_loss: "Loss broadcasts",
  growing_graph: "Growing graph",
  retracing: "Retracing",
  unused_nonfinite: "Unused NaN or Inf",
  stale_gradients: "Stale gradients",
  double_softmax: "Double softmax",
  eval_mode: "Left in eval mode",
  ranks_differ: "Ranks differ",
  nonfinite_state: "Non-finite state",
  spike: "Spike",
  sees_future: "Sees the future",
  mixes_examples: "Mixes examples",
  sees_padding: "Sees padding",
  random_in_eval: "Random in evaluation",
  nothing_trained: "Nothing is trained",
  discarded_gradients: "Discarded gradients",
  rate_collapsed: "Learning rate collapsed",
  rounded_updates: "Updates are rounded away",
  checkpoint_not_loaded: "Checkpoint not loaded",
  first_loss: "First loss is too high",
  repeated_batches: "Repeated batches",
};

/** What holds of a model that has passed an experiment. */
export const PASSED: Partial<typeof TITLES> = {
  sees_future: "Does not see the future",
  mixes_examples: "Keeps examples apart",
  sees_padding: "Ignores padding",
  random_in_eval: "Not random in evaluation",
};
