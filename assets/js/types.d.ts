// The types of the page's state and of the server's responses. Only the type checker reads this.

/** A catalog key, and the values for its placeholders. A value may itself be a Message. */
interface Message {
  key: string;
  values?: Record<string, unknown>;
}

/** The final chunk of a response: an error, or else the fields of T. */
type FinalChunk<T> = { error: Message } | ({ error?: undefined } & T);

type Status = "waiting" | "running" | "done" | "stopped" | "failed";
type GenerationName = "presets" | "own" | "preview" | "branch";
type HtmlName = "panel" | "scores" | "sweep" | "inside" | "ablation" | "quiz" | "worksheet";
type ResultName = GenerationName | HtmlName | "baselines";

/** A value that the server computes. results.js keeps it up to date. */
interface Result<T> {
  /** The request that `status` and `error` refer to. */
  request: object | null;
  status: Status;
  error: Message | null;
  /** A response that is newer than `response`, but is still streaming or was interrupted. */
  partial: T | null;
  /** The last complete response. */
  response: T | null;
}

interface HtmlResponse<Request = object> {
  request: Request;
  html: string;
}

/** A value for each knob in settings.py. */
type Knobs = Record<string, unknown>;

/** Determines the first logits. `weights_version` changes when an in-memory model is trained. */
interface ModelInput {
  model: string;
  weights_version: number;
  prompt: string;
  chat: boolean;
}

/** The parameters that all the completions on the screen have in common. */
interface SharedParams extends ModelInput {
  seed: number;
  max_new_tokens: number;
}

type Controls = SharedParams & Knobs;

/** Sent in a generation's first chunk. `size` counts its sequences; `rows` has their indices, by seed. */
interface GenerationMetadata {
  prompt: [text: string, classes: string][];
  source: string;
  notices: Message[];
  seeds: number[];
  size: number;
  /** Whether one completion is cheap enough to generate while a slider is being dragged. */
  live: boolean;
  groups: Record<string, { settings: Knobs; caption: string; rows: number[] }>;
}

/** experiments/detokenizer.py explains `pieces`, `labels` and `continuationIndices`. */
interface Completion {
  ids: number[];
  pieces: string[];
  /** Each token's probability, in percent. */
  percents: number[];
  labels: Record<number, string>;
  continuationIndices: number[];
  /** Each token's CSS classes, and the footer's HTML. Null until the completion is finished. */
  metrics: { marks: string[]; scores: string } | null;
}

/** `ids`, `pieces` and `percents` are appended to a completion; the other fields replace its own. */
type Delta = [
  sequenceIndex: number,
  Completion["ids"],
  Completion["pieces"],
  Completion["percents"],
  Completion["labels"],
  Completion["continuationIndices"],
  Completion["metrics"],
];

/** The response of `stream_completions` in ui/playground/completions.py. */
interface Generation {
  request: SharedParams & { first_tokens?: number[]; pinned?: State["pinned"] };
  metadata: GenerationMetadata;
  completions: Completion[];
  /** These two are in the final chunk, and only if all the seeds were generated. */
  records: unknown[];
  ratings: string;
}

/** A token on a card, identified by the token ids that precede it. */
interface TokenPosition {
  card: string;
  before: number[];
}

/** The position that the probability table explains, and under which knobs. */
interface PanelRequest extends TokenPosition, Knobs {
  seed: number;
  opened: number[];
  part?: number;
  greedy?: boolean;
  what_if?: boolean;
}

interface State {
  /** How often Gradio has mounted each view. It first does so when the view's tab is opened. */
  mountCounts: Record<string, number>;
  isGradioConnected: boolean;
  /** Whether the URL has been parsed, so that `controls` matches the screen. */
  isInitialized: boolean;
  language: string;
  tab: string;
  linkNotices: Message[];
  /** `snippets` maps a heading's catalog key to text to copy. `action` is the confirm button's. */
  dialog: { title: string; message?: Message; snippets?: Record<string, string>; action?: string } | null;

  controls: Controls;
  showMoreControls: boolean;
  /** Whether the debounce timer is running, a slider is held, or an IME composition is open. */
  isDebouncing: boolean;
  isDragging: boolean;
  isComposing: boolean;
  /** Whether the weights had changed at the last poll. */
  isTraining: boolean;
  /** From a knob's first change until it is released and the debounce timer has expired. */
  isAdjustingKnob: boolean;

  presets: Result<Generation>;
  /** By preset letter, the enabled knobs that replace the preset's. */
  pinned: Record<string, Knobs>;
  /** Generated with the user's knobs. */
  own: Result<Generation>;
  preview: Result<Generation>;
  /** When `preview` is requested. Set from a knob's change until `own` is current again. */
  previewMode: "live" | "onRelease" | null;
  /** The user's completion before the last knob adjustment. */
  previousTokenIds: number[] | null;
  branch: Result<Generation>;
  /** A stack of requests. The last one is displayed. */
  branches: (Controls & { parent: TokenPosition })[];
  seedIndex: number;
  showMoreMarks: boolean;
  showTemplate: boolean;

  panel: Result<HtmlResponse<PanelRequest>>;
  selection: TokenPosition;
  /** The knobs that were changed since a token of a preset or a branch was selected. */
  whatIfKnobs: Knobs | null;
  /** The indices in the table's ranked token list at which a collapsed gap was expanded. */
  expandedGaps: number[];
  drawSeed: number | null;

  /** Whether the view that scores the user's continuation replaces the cards. */
  showScoring: boolean;
  baselines: Result<{ request: SharedParams; greedy: number[]; sampled: number[] }>;
  scores: Result<HtmlResponse>;

  sweep: Result<HtmlResponse & { progress: number }>;
  /** Empty for the default sweep. */
  sweepKnob: string;
  /** The swept value whose completions are displayed. */
  sweepValue: string;
  sweepTooltip: { metric: string; x: number; y: number } | null;
  inside: Result<HtmlResponse<ModelInput>>;
  insideSelection: (ModelInput & { block: number; back: number }) | null;
  ablation: Result<HtmlResponse>;
  variant: string;
  quiz: Result<HtmlResponse>;
  worksheet: Result<HtmlResponse>;
  downloadError: Message | null;

  // storage.js persists the remaining fields.
  recentPrompts: string[] | null;
  /** `setupLanguage` is the language whose model and prompt the step has applied. */
  lessonStep: { name: string; setupLanguage: string | null; showAnswer: boolean } | null;
  quizAnswers: { language: string; ratings: Record<number, string> } | null;
  /** Null until the user types. */
  conclusion: string | null;
  continuation: string | null;
}
